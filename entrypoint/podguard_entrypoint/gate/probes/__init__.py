"""Gathers facts about the machine, the software and the job. Nothing here judges them."""
