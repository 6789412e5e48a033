"""Recurring runs. There is no daemon: the system's scheduler calls `tick` every minute."""
