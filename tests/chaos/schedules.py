"""What goes wrong in one run, drawn from a seed."""

import random
from dataclasses import dataclass, replace

from podguard.providers.sim.scenario import Fault

STEPS = 64  # a run without faults takes about 50
STEPS_OF_A_BATCH = 200  # one without faults takes about 190
_EVERY_BATCH = 5
TIGHT_BUDGET = 0.4 / 3600 * 100  # so many seconds of the cheapest pod
_PASSING = {
    "both": [
        *("create-500", "create-timeout", "create-late", "create-fails", "no-capacity"),
        *("rate-limit", "outage", "delete-fails", "delete-ignored"),
        *("stop-refused", "start-refused", "declined", "pod-key-refused"),
    ],
    "runpod": ["proxy-404", "proxy-502", "proxy-524", "proxy-cut", "proxy-chunks"],
    "vast": ["bid-left-behind", "deprecated"],
}
_MIDWAY = ["restart", "restart-wiped", "pod-lost", "pod-stopped", "container-dies", "launcher-dies"]
_BAD_HOSTS = ["never-starts", "port-closed", "restart-loop", "ecc", "wrong-results", "pull-cut"]
_BAD_HOSTS += ["bad-memory"]
POOR_HOSTS = ["power-brake", "slow", "slow-network", "no-network"]
_TROUBLE = ["", "", "", "broke", "sold out", "creates fail", "broke midway", "broke midway"]
_OF_A_BUCKET = ["refused", "error", "stall", "cut", "garbled"]
_ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
OWN_FAILURES = {
    "a number": "print('epoch 9: squared error 8031.7'); sys.exit(1)",
    "a server": "raise ConnectionError('503, the server is busy or unavailable')",
    "a caught error": f"print({_ECC!r}, file=sys.stderr); sys.exit('the accuracy is too low')",
    "a kill": f"print({_ECC!r}, flush=True); os.kill(os.getpid(), 9)",
    "its own doing": "raise RuntimeError('CUDA error: unknown error')",
}
"""How a job may end of its own fault, each in words that could be taken for the machine's."""


@dataclass(frozen=True)
class Schedule:
    provider: str = "runpod"
    kills: tuple[int, ...] = ()
    """For each supervisor in turn, the step at which it is killed."""
    downtime: float = 0
    faults: tuple[Fault, ...] = ()
    bad_host: str = ""
    """The fault of the only host of the cheapest model, which is therefore offered again."""
    midway: tuple[str, ...] = ()
    """What befalls each pod in turn while its job runs."""
    afterwards: str = ""
    """What befalls the pod once its job has finished."""
    unheard: bool = False
    """Whether every answer that tells of the finish is lost until `afterwards` has happened."""
    cancel_at: int | None = None
    """The step of the first supervisor at which the user cancels."""
    listing_lag: float = 0
    volume: bool = False
    restartable: bool = True
    checkpoint: bool = False
    """Whether the job is in the middle of a save when `midway` befalls its pod."""
    spot: bool = False
    broke: bool = False
    failure: str = ""
    """Which of the OWN_FAILURES the job ends with, once it has written its result."""
    disk_full_at: int | None = None
    """The step of the first supervisor at which another program fills the disk at home."""
    takes_reserve: bool = False
    """Whether that program also takes the room that podguard has set aside."""
    across: bool = False
    """Whether the run also names the other provider, which then has all but the cheapest model."""
    trouble: str = ""
    """What is wrong, for good, with the first of two providers."""
    hangs: bool = False
    """Whether the job hangs once it has written its result."""
    idle_timeout: bool = False
    keeps: bool = False
    """Whether the run keeps its pod for a moment, and nobody takes it."""
    finds_a_kept_pod: bool = False
    rival: str = ""
    """Who else reaches for that pod: `another run`, `extend`, or `its keeper` at the deadline."""
    deadline_in: float | None = None
    """The seconds from the run's start to that pod's deadline, if it is near."""
    to_a_bucket: bool = False
    stays_away: bool = False
    """Whether a launcher that dies midway comes back only once the pod has ended its own bill."""
    has_an_input: bool = False
    bucket_faults: tuple[str, ...] = ()
    """What befalls each request in turn, once there is a pod."""
    bucket_down: str = ""
    """What befalls every request from the job's start on, until the run ends or is held."""
    jobs: int = 0
    """How many a batch has, of which two run at a time. Only the second fails or hangs."""
    execs: bool = False
    """Whether the user writes a file with `exec`, beside the job and in a pod that is kept."""
    awaits_a_copy: bool = False
    """Whether the job goes on only once its early files are at home."""
    budget: float = 0
    """A batch's, if it is meant to be spent: each job then goes on for ever after its result."""
    dev: bool = False
    """Whether it is a dev pod, whose user sends a change and leaves the job running there."""
    extends: bool = False
    """Whether the job outlasts its first --timeout, which the user raises once it has started."""
    race: str = ""
    """How two pods start: `together`, `first is slow`, `others are slow`, or a `late` hedge."""

    @property
    def must_finish(self):
        has_bad_key = any(fault.kind == "expired-key" for fault in self.faults)
        is_killed = not self.restartable and set(self.midway) - {"launcher-dies"}
        must_fetch_again = self.midway and (self.has_an_input or self.checkpoint)
        is_cut_off = self.bucket_down and must_fetch_again
        is_ended = self.broke or self.cancel_at or self.budget
        return not (is_ended or has_bad_key or is_killed or is_cut_off)

    @property
    def cuts_off_later_jobs(self):
        """Whether the bucket goes down as a batch's first job starts, with the others' input."""
        return bool(self.jobs and self.bucket_down and self.has_an_input)


def draw(seed):
    chance = random.Random(seed)
    provider = chance.choice(["runpod", "runpod", "vast"])
    spot = provider == "vast" and chance.random() < 0.6
    kinds = chance.sample(_PASSING["both"] + _PASSING[provider], chance.randint(0, 4))
    creates = [kind for kind in kinds if kind.startswith("create")]
    faults = [_fault(kind, chance) for kind in kinds if kind not in creates[2:]]
    if chance.random() < 0.05:
        faults.append(Fault("expired-key", times=chance.randint(1, 12), skip=chance.randint(0, 8)))
    events = _MIDWAY + ["outbid"] * 3 * spot
    later_kills = (chance.randint(1, STEPS) for _ in range(chance.choice([0, 0, 1, 2])))
    schedule = Schedule(
        provider=provider,
        kills=(seed % STEPS + 1, *later_kills),
        downtime=chance.choice([0, 0, 0.5, 3]),
        faults=tuple(faults),
        bad_host=chance.choice(_BAD_HOSTS) if chance.random() < 0.2 else "",
        midway=tuple(chance.choice(events) for _ in range(chance.choice([0, 0, 0, 1, 1, 2]))),
        afterwards=chance.choice(["", "", "restart", "restart-wiped", "pod-stopped"]),
        listing_lag=chance.choice([0, 0.6]),
        restartable=spot or chance.random() < 0.7,
        spot=spot,
        broke=chance.random() < 0.02,
    )
    volume = provider == "runpod" and chance.random() < 0.25
    worst = "outbid" if spot else "pod-lost" if volume else schedule.afterwards
    schedule = replace(
        schedule,
        volume=volume,
        afterwards=worst if chance.random() < 0.3 else schedule.afterwards,
        unheard=chance.random() < 0.5,
        cancel_at=chance.randint(1, schedule.kills[0]) if chance.random() < 0.08 else None,
        checkpoint=schedule.restartable and not volume and chance.random() < 0.4,
        failure=chance.choice(list(OWN_FAILURES)) if chance.random() < 0.25 else "",
        disk_full_at=chance.randint(1, schedule.kills[0]) if chance.random() < 0.15 else None,
        takes_reserve=chance.random() < 0.7,
    )
    across, hangs = chance.random() < 0.4, chance.random() < 0.1
    is_poor = not schedule.bad_host and chance.random() < 0.2
    schedule = replace(
        schedule,
        across=across,
        trouble=chance.choice(_TROUBLE) if across and not (spot or volume) else "",
        bad_host=chance.choice(POOR_HOSTS) if is_poor else schedule.bad_host,
        hangs=hangs,
        idle_timeout=hangs or chance.random() < 0.3,
        **({"failure": "", "afterwards": ""} if hangs else {}),
    )
    schedule = _with_a_bucket(_with_kept_pods(schedule, chance), chance)
    execs = random.Random(-seed).random() < 0.45 and not schedule.idle_timeout  # the job waits
    schedule = replace(schedule, execs=execs)
    if seed % _EVERY_BATCH == 3:
        schedule = _as_a_batch(schedule, seed // _EVERY_BATCH, chance)
    schedule = _with_dev_and_extend(schedule, random.Random(f"daily loop {seed}"))
    return _with_a_race(schedule, random.Random(f"race {seed}"))


def _with_a_race(schedule, chance):
    if schedule.volume or schedule.budget or chance.random() >= 0.35:
        return schedule
    race = chance.choice(["together", "together", "first is slow", "others are slow", "late"])
    # A create takes six steps, so these lie in and between the two, and in the race.
    first = chance.randint(5, 30) if chance.random() < 0.7 else schedule.kills[0]
    is_bound = schedule.cancel_at or schedule.disk_full_at  # which must come before that kill
    return replace(
        schedule, race=race, kills=schedule.kills if is_bound else (first, *schedule.kills)
    )


def _with_dev_and_extend(schedule, chance):
    is_dev, extends, is_a_rival = (chance.random() < share for share in (0.2, 0.2, 0.6))
    if schedule.finds_a_kept_pod and is_a_rival and not schedule.rival:
        schedule = replace(schedule, rival="extend")
    plain = replace(schedule, hangs=False, idle_timeout=False, checkpoint=False, execs=False)
    if is_dev and not schedule.jobs:
        return replace(plain, dev=True, failure="", afterwards="")
    if extends and not schedule.budget:
        is_unwatched = "launcher-dies" in schedule.midway  # so the job may never finish
        return replace(plain, extends=True, afterwards="" if is_unwatched else plain.afterwards)
    return schedule


def _as_a_batch(schedule, number, chance):
    later = (chance.randint(1, STEPS_OF_A_BATCH) for _ in schedule.kills[1:])
    first = number % STEPS_OF_A_BATCH + 1
    schedule = replace(
        schedule,
        jobs=3,
        kills=(first, *later),
        cancel_at=schedule.cancel_at and chance.randint(1, first),
        disk_full_at=schedule.disk_full_at and chance.randint(1, first),
    )
    if chance.random() >= 0.2:
        return schedule
    # No budget holds while the provider will not end a pod, or the pod cannot be recorded.
    faults = (
        each for each in schedule.faults if each.kind.startswith(("proxy", "no-", "declined"))
    )
    stays_away = chance.random() < 0.5
    return Schedule(
        provider="runpod",
        kills=() if stays_away else schedule.kills,
        downtime=schedule.downtime,
        faults=tuple(faults),
        midway=("", "launcher-dies") if stays_away else schedule.midway[:1] * (not schedule.spot),
        stays_away=stays_away,
        jobs=3,
        budget=TIGHT_BUDGET,
    )


def _with_a_bucket(schedule, chance):
    if chance.random() >= 0.35:
        return schedule
    has_an_input = chance.random() < 0.4
    passing = [*[""] * 5, *_OF_A_BUCKET, "cut", "unanswered"]
    stays_away = not (schedule.hangs or schedule.cancel_at) and chance.random() < 0.35
    return replace(
        schedule,
        stays_away=stays_away,
        midway=(*schedule.midway, *["launcher-dies"] * stays_away),
        to_a_bucket=not has_an_input or chance.random() < 0.8,
        has_an_input=has_an_input,
        bucket_faults=tuple(chance.choices(passing, k=chance.choice([0, 6, 14]))),
        bucket_down=chance.choice(_OF_A_BUCKET) if chance.random() < 0.2 else "",
    )


def _with_kept_pods(schedule, chance):
    schedule = replace(schedule, keeps=chance.random() < 0.2)
    if schedule.disk_full_at or chance.random() >= 0.35:
        return schedule
    rival = chance.choice(["", "", "another run", "another run", "its keeper"])
    is_near = rival == "its keeper" or chance.random() < 0.25
    deadline_in = chance.uniform(-0.1, 0.6) if is_near else None
    return replace(schedule, finds_a_kept_pod=True, rival=rival, deadline_in=deadline_in)


def _fault(kind, chance):
    if kind.startswith(("create", "no-capacity", "declined", "bid")):
        return Fault(kind, delay=2.5)
    if kind.startswith("proxy"):
        return Fault(kind, times=chance.randint(1, 4), skip=chance.randint(0, 16))
    return Fault(kind, times=chance.randint(1, 6), skip=chance.randint(0, 1 if "-" in kind else 6))
