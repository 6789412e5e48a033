"""Which kind of schedule a seed stands for."""

from . import harness, own_machines, schedules

_EVERY_ON_HOSTS = 5


def draw(seed):
    return (own_machines if seed % _EVERY_ON_HOSTS == 1 else schedules).draw(seed)


def play(seed, s3):
    if isinstance(schedule := draw(seed), own_machines.HostSchedule):
        return own_machines.play(schedule)
    return harness.play(schedule, s3)
