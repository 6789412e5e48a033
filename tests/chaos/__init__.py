"""Seeded chaos: real supervisors killed with SIGKILL, real pods, and faults in every layer.

`python -m tests.chaos COUNT` runs that many schedules. Each is judged by the simulator's ledger and
by a diary that the job writes outside its pod, never by what podguard says of itself.
"""
