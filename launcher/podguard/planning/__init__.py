"""Makes a job's plan, and decides which offer to rent next and when to stop renting."""
