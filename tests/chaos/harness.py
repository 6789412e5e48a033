"""Plays one schedule and judges it."""

import json
import math
import multiprocessing
import re
import sqlite3
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from podguard.providers.sim.pod import SimulatedPod
from podguard.providers.sim.scenario import Fault, GpuSpec, HostSpec, Volume
from podguard.providers.sim.world import ACCOUNT_KEY
from tests.support import write
from tests.support.buckets import SECRET
from tests.support.disks import small_disk
from tests.support.downloads import Downloads
from tests.support.rentals import A40, RTX_4090, settings_for, settings_for_both, simulator

from . import launcher
from .bucket import Bucket
from .schedules import OWN_FAILURES, POOR_HOSTS

JOB = """\
import glob, os, sys, time
diary, pod = os.environ["DIARY"], os.environ.get("RUNPOD_POD_ID") or os.environ["CONTAINER_ID"]
job = os.environ.get("JOB", "0")
def note(what, detail):
    with open(f"{diary}/diary", "a") as file:
        print(what, job, detail, file=file)
note("saw", ascii([*os.environ.values(), *(open(name).read() for name in glob.glob("*.txt"))]))
if os.path.exists("deleted.txt") or open("edited.txt").read() != "new":
    note("stale", pod)
if job != "0" and os.path.exists("result"):
    note("stale", pod)
side, hidden = "../side/table.csv", os.path.expanduser("~/.cache/mine/note")
if any(os.path.exists(path) and open(path).read() not in (job, "") for path in (side, hidden)):
    note("stale", pod)
for path in ("out/early", "scratch", side, hidden):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "w") as file:
        file.write(job)
if os.environ.get("HAS_INPUT") and open("data/in").read() != "input" * 50_000:
    note("stale", pod)
if "--checkpoint" in sys.argv:
    for path in glob.glob("state/step"):
        note("resumed", open(path).read() or "nothing")
    os.makedirs("state", exist_ok=True)
    open("state/step", "w").write("whole")
    time.sleep(float(os.environ["TIME_TO_COPY"]))
    saving = open("state/step", "wb", buffering=0)
    saving.write(b"half")
note("started", pod)
while not os.path.exists(f"{diary}/go-{pod}-{job}"):
    time.sleep(0.02)
print("".join(f"{n}\\n" for n in range(3000)), end="")
os.rename("out/early", "out/late"), os.unlink("scratch")
with open("result", "wb") as file:
    file.write(bytes(range(256)) * 3000 + job.encode())
note("finished", pod)
if job != "0":
    open("edited.txt", "w").write("spoilt")
if job not in ("0", os.environ.get("ODD_JOB", job)):
    sys.exit()
"""
EARLIER_JOB = """\
import os
open("result", "w").write("old"), open("edited.txt", "w").write("spoilt")
os.mkdir("../side"), open("../side/table.csv", "w").write("old")
"""
RIVAL_JOB = JOB.partition('note("saw"')[0] + 'note("rival", pod), time.sleep(0.5)'
_VOLUME = "data"
_MOST_SUPERVISORS = 12
_FIRST_TIMEOUT = _IDLE_DEV_POD = 10
_TIME_TO_END_ITSELF = 40
_LASTING = {"sold out": "no-capacity", "creates fail": "create-fails"}
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["tests.chaos.harness"])


def _result(job):
    return bytes(range(256)) * 3000 + job.encode()


def _files_in(folder, prefix=""):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {prefix + str(path.relative_to(folder)): path.read_bytes() for path in files}


def play(schedule, s3, safeguard=None, patience=150):
    """Return what went wrong, which should be nothing, and some figures. `s3` is a port."""
    hosts = (HostSpec(fault=schedule.bad_host),) if schedule.bad_host else (HostSpec(), HostSpec())
    if schedule.race in ("first is slow", "late"):
        hosts = tuple(replace(each, pull_seconds=1.5) for each in hosts)
    cheapest = (GpuSpec(A40, 0.4, hosts=hosts),)
    dearer = (0.41, 0.42) if schedule.budget else (0.9, 1.0)
    others = (GpuSpec(RTX_4090, dearer[0]), GpuSpec("NVIDIA L40S", dearer[1]))
    if schedule.race == "others are slow":
        others = tuple(replace(each, hosts=(HostSpec(pull_seconds=3),)) for each in others)
    scenario = {
        "listing_lag_seconds": schedule.listing_lag,
        "page_size": 1,
        "volumes": (Volume(_VOLUME),),
        "boot_seconds": 0.1,
        "balance": 0.01 if schedule.broke else 100,
    }
    # With a volume or a bid the second provider drops out, so the first needs all models then.
    is_split = schedule.across and not (schedule.volume or schedule.spot)
    stock = {schedule.provider: cheapest if is_split else cheapest + others}
    stock |= {name: others for name in {"runpod", "vast"} - stock.keys() if schedule.across}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if schedule.disk_full_at:
            stack.enter_context(small_disk(folder / "state", 16))
        clouds = {
            name: stack.enter_context(simulator(provider=name, gpus=gpus, **scenario))
            for name, gpus in stock.items()
        }
        source = stack.enter_context(Downloads(size=8_000_000))
        bucket = stack.enter_context(Bucket(schedule, s3))
        deadline = time.monotonic() + patience * (1 + bucket.is_used + bool(schedule.jobs))
        game = _Game(schedule, safeguard, folder, clouds, source.url, deadline, bucket)
        complaints, log = game.play(), game.debug_log("*")
        return complaints, {
            "kills": game.kills,
            "pods": len(game.pods) - len(clouds),
            "finished": game.has_finished,
            "resumes": len(game.resumed_from),
            "own failures": bool(schedule.failure and game.has_finished),
            "full disks": game.disk_was_full,
            "across providers": schedule.across,
            "at the second provider": len(game.worlds[-1].pods) > 1 and schedule.across,
            "races": log.count('"event": "hedging"'),
            "pods that were not needed": log.count('"after": "NotNeeded"'),
            "races with both pods up": game.races_with_both_up,
            "kills between two creates": game.kills_between_creates,
            "poor hosts replaced": log.count('"event": "poor-host"'),
            "hangs": schedule.hangs and game.has_finished,
            "pods kept": log.count('"event": "kept"'),
            "kept pods taken": log.count('"event": "taken"'),
            "races lost": log.count("another run has just taken it"),
            "deadlines met first": len(re.findall("its time is up|can no longer be had", log)),
            "with a bucket": bucket.is_used,
            "requests to it that failed": bucket.failures,
            "results in the bucket": any("result" in bucket.results(each) for each in game.run_ids),
            "results home instead": "They come home instead" in log,
            "files written with exec": sum(what == "exec" for what, _ in game.diary),
            "dev pods worked in": schedule.dev and game.has_finished,
            "jobs that outlasted their first limit": len(game.finished_jobs) * schedule.extends,
            "waiting pods to extend": schedule.rival == "extend",
            "batches": bool(schedule.jobs),
            "their jobs that finished": len(game.finished_jobs) * bool(schedule.jobs),
            "batches that spent their budget": bool(schedule.budget),
            "pods that deleted themselves after delivery": game.self_deletions,
        }


def _knows_of_the_finish(pod):
    """A container that dies between the job's last line and its exit has not run it to its end."""
    folder = pod.workspace / ".podguard" / Path(pod.env["PODGUARD_POD_DIR"]).parent.name
    result, is_marked = folder / "job/result", (folder / "finished.json").exists()
    with suppress(FileNotFoundError):
        return pod.state == "running" and is_marked and result.stat().st_size == len(_result("0"))
    return False


def _was_cancelled(pod):
    states = pod.workspace.glob(".podguard/*/attempt-*/state.json")
    is_cancelled = any('"ending": "cancelled"' in state.read_text() for state in states)
    return is_cancelled or (pod.state, pod.ended_by) == ("deleted", "account")


class _Game:
    def __init__(self, schedule, safeguard, folder, clouds, source, deadline, bucket):
        self.schedule, self.folder, self.source, self.deadline = schedule, folder, source, deadline
        self.worlds = [cloud.world for cloud in clouds.values()]
        env = settings_for_both(**clouds) if schedule.across else settings_for(*clouds.values())
        env |= {"PODGUARD_HOME": str(folder / "state"), "HOME": str(folder)}
        env |= bucket.settings
        self.bucket, bucket.has_pods = (
            bucket,
            lambda: len(self.pods) > len(self.worlds) and self.has_faults,
        )
        self.has_faults = False
        self.setting = (folder, env, safeguard)
        self.midway, self.afterwards = list(schedule.midway), schedule.afterwards
        self.met, self.kills, self.process, self.left_alone = set(), 0, None, None
        self.kills_between_creates, self.races_with_both_up = 0, False
        self.disk_was_full, self.execs, self.not_before = False, {}, {}
        self.jobs = [str(number) for number in range(1, schedule.jobs + 1)] or ["0"]
        self.run_ids = [launcher.RUN_ID + f"-{job}" * (job != "0") for job in self.jobs]

    @property
    def pods(self):
        return {pod.id: pod for world in self.worlds for pod in list(world.pods.values())}

    @property
    def our_living_pods(self):
        return [pod for pod in self.pods.values() if pod.state != "deleted" and pod.machine.number]

    @contextmanager
    def _locked(self):
        with self.worlds[0].lock, self.worlds[-1].lock:
            yield

    @property
    def entries(self):
        """What happened, to which job of a batch, and on which pod or with what."""
        return [line.split(" ", 2) for line in (self.folder / "diary").read_text().split("\n")[:-1]]

    @property
    def diary(self):
        return [(what, detail) for what, _, detail in self.entries]

    @property
    def finished_jobs(self):
        return {job for what, job, _ in self.entries if what == "finished"}

    @property
    def has_finished(self):
        return bool(self.finished_jobs)

    @property
    def self_deletions(self):
        finished = (self.pods[pod] for what, pod in self.diary if what == "finished")
        has_left = any((pod.state, pod.ended_by) == ("deleted", "pod") for pod in finished)
        return has_left and self.schedule.to_a_bucket and not self.schedule.keeps

    @property
    def resumed_from(self):
        return [state for what, state in self.diary if what == "resumed"]

    def play(self):
        schedule = self.schedule
        secret = {"project/notes.txt": ACCOUNT_KEY, "variables": f"TOKEN={ACCOUNT_KEY}"}
        is_endless = schedule.hangs or bool(schedule.budget)
        job = JOB + OWN_FAILURES.get(schedule.failure, "") + "\ntime.sleep(900)" * is_endless
        write({"project/rival.py": RIVAL_JOB, "diary": "", **secret}, self.folder)
        foreign = [self._add_foreign_pod(*each) for each in enumerate(self.worlds)]
        if schedule.finds_a_kept_pod:
            self._have_a_pod_kept()
        write({"project/job.py": job, "project/edited.txt": "new"}, self.folder)
        if schedule.unheard and schedule.afterwards:
            (self.folder / launcher.DEAF).touch()
        own = (*["--keep", "2s"] * schedule.keeps, *self.bucket.options, *self._of_a_batch())
        user = self._plan(own)
        rival = self._start_the_rival()
        complaints = self._supervise()
        if user:
            user.kill()
        if rival:
            rival.join(max(self.deadline - time.monotonic(), 0))
            rival.kill()
        if schedule.finds_a_kept_pod and schedule.execs:  # whose collection a kill may have cut off
            self._run(launcher.run_another, launcher.KEEPER)
        complaints += ["the run never ended"] if self._state() != "ended" else []
        kept = self._kept()
        complaints += [f"pod {p.name} leaked" for p in self.our_living_pods if p.id not in kept]
        complaints += self._await_the_deadlines(kept)
        for world in self.worlds:
            world.faults = []
        if self._state() == "ended":  # or the sweep would start a supervisor that outlives us
            if schedule.finds_a_kept_pod:
                self._run(launcher.end_the_keepers_pod, True)
            self._run(launcher.tidy_up)
            complaints += [
                f"kept pod {p.name} leaked" for p in self.our_living_pods if p.id in kept
            ]
        for pod, world in zip(foreign, self.worlds, strict=True):
            if pod.state != "starting" or any(f"/{pod.id}" in call.target for call in world.calls):
                complaints.append("a foreign pod was touched")
        complaints += self._judge_reuse() + self._judge_budget()
        complaints += dict.fromkeys(each for job in self.jobs for each in self._judge_job(job))
        return complaints + self._judge_checkpoint() + self._judge_secrecy()

    def _plan(self, options):
        """Store the run. For a dev pod, return the process of its user."""
        if not self.schedule.dev:
            limit = ["--timeout", f"{_FIRST_TIMEOUT}s"] * self.schedule.extends
            self._run(launcher.plan, self._arguments("job.py", *options, *limit))
            return None
        write({"project/edited.txt": "not sent yet"}, self.folder)
        limit = ["--idle-timeout", f"{_IDLE_DEV_POD}s"]
        self._run(launcher.plan_a_dev_pod, self._arguments(*options, *limit))
        user = _processes.Process(target=launcher.work_in_each_dev_pod, args=self.setting)
        user.start()
        return user

    def _of_a_batch(self):
        schedule = self.schedule
        if not schedule.jobs:
            return []
        options = ["--each", f"n={','.join(self.jobs)}", "--env", "JOB={n}", "--parallel", "2"]
        if schedule.budget:
            return [*options, "--budget", str(schedule.budget)]
        return [*options, "--budget", "1", "--env", "ODD_JOB=2"]

    def _have_a_pod_kept(self):
        files = {"job.py": EARLIER_JOB, "edited.txt": "old", "deleted.txt": ""}
        write(files, self.folder / "project")
        keep = "10m" if self.schedule.deadline_in is None else "4s"
        self._run(launcher.plan, self._arguments("job.py", "--keep", keep), launcher.KEEPER)
        self._run(launcher.run_another, launcher.KEEPER)
        if self.schedule.execs:
            self._run(launcher.write_with_exec, launcher.KEEPER, "keeper")
        (self.folder / "project/deleted.txt").unlink()

    def _start_the_rival(self):
        """Let the faults begin, and start whoever else reaches for the kept pod as our run does."""
        schedule = self.schedule
        if schedule.rival == "another run":
            self._run(launcher.plan, self._arguments("rival.py"), launcher.RIVAL)
        self._set_faults()
        for until in self._kept().values() if schedule.deadline_in is not None else ():
            self._wait(until - schedule.deadline_in - time.time())
        function, argument = {
            "another run": (launcher.run_another, launcher.RIVAL),
            "extend": (launcher.extend, launcher.KEEPER),
            "its keeper": (launcher.end_the_keepers_pod, False),
        }.get(schedule.rival, (None, None))
        rival = function and _processes.Process(target=function, args=(*self.setting, argument))
        if rival:
            rival.start()
        return rival

    def _kept(self):
        """Return the deadline of each pod that is kept."""
        leases = (
            json.loads(document)
            for (document,) in self._query("SELECT document FROM lease_records")
        )
        return {each["pod_id"]: each["kept_until"] for each in leases if each["state"] == "kept"}

    def _await_the_deadlines(self, kept):
        """With no launcher left, the pods whose time is up must end their own bills."""

        def billing():
            due = [pod for pod in self.our_living_pods if kept.get(pod.id, math.inf) < began + 5]
            return [pod for pod in due if pod.state != "stopped"]

        began = time.time()
        while billing() and time.time() < began + _TIME_TO_END_ITSELF:
            time.sleep(0.1)
        return [f"kept pod {pod.name} billed on after its deadline" for pod in billing()]

    def _set_faults(self):
        self.has_faults = True
        trouble, first = self.schedule.trouble, self.worlds[0]
        for world in self.worlds:
            world.faults = list(self.schedule.faults)
        first.faults += [Fault(_LASTING[trouble], times=10**6)] if trouble in _LASTING else []
        if trouble == "broke":
            first.scenario = replace(first.scenario, balance=0)

    def _supervise(self):
        """Start supervisors until the run has ended, as a user would with `attach`."""
        schedule, kills, complaints = self.schedule, iter(self.schedule.kills), []
        steps = {
            "cancel": schedule.cancel_at,
            "fill the disk": schedule.disk_full_at,
            "take the reserve": schedule.takes_reserve and schedule.disk_full_at,
        }
        for _ in range(_MOST_SUPERVISORS):
            exit_code = self._run(launcher.supervise, {**steps, "kill": next(kills, None)})
            steps = {}
            if exit_code < 0:
                self.kills += 1
                is_first = len(self.pods) == len(self.worlds) + 1 and not self.diary
                self.kills_between_creates += bool(schedule.race and is_first)
                while self._stays_away() and time.monotonic() < self.deadline:
                    self._wait(0)
                self._wait(schedule.downtime)
                continue
            if (self.folder / "state/filler").exists():
                complaints += self._stop_pods_then_make_room()
            if self._state() == "ended":
                break
            self.bucket.mend()
        return complaints

    def _stop_pods_then_make_room(self):
        def billing():
            with self._locked():
                return [pod for pod in self.our_living_pods if pod.state != "stopped"]

        self.disk_was_full, until = True, min(self.deadline, time.monotonic() + 40)
        while billing() and time.monotonic() < until:
            self._run(launcher.end_bills, bool(self.schedule.cancel_at))
            self._wait(0.5)
        complaints = [f"pod {pod.name} billed on while the disk was full" for pod in billing()]
        (self.folder / "state/filler").unlink()
        return complaints

    def _stays_away(self):
        """The launcher is away until the finish, which a cancelled job never reaches."""
        with self._locked():
            pod = self.left_alone
            pods = self.our_living_pods if self.schedule.budget else [pod]
            is_billing = self.schedule.stays_away and any(
                each and each.state in ("starting", "running") for each in pods
            )
            return pod and (self.afterwards or is_billing) and not _was_cancelled(pod)

    def _arguments(self, *first):
        schedule = self.schedule
        never_answers = schedule.bad_host in ("never-starts", "port-closed")
        # The limit also holds for setup, which must outlast a bucket's passing faults.
        fetches = schedule.has_an_input or (schedule.to_a_bucket and schedule.restartable)
        short = 2.5 * launcher.TIMEOUTS.bucket if fetches else 4
        return [
            *(*first, "--env", f"DIARY={self.folder}", "--env-file", "../variables"),
            *("--env", f"TIME_TO_COPY={3 if schedule.to_a_bucket else 0.8}"),
            *("--max-attempts", "15", "--linger", "2s"),
            *("--boot-timeout", f"{short:g}s" if never_answers else "9m"),
            *["--output", str(self.folder / "state/outputs")]
            * bool(schedule.disk_full_at and not schedule.to_a_bucket),
            *["--volume", _VOLUME] * schedule.volume,
            *["--restartable"] * schedule.restartable,
            *["--spot"] * schedule.spot,
            *["--hedge", "0.7s" if schedule.race == "late" else "0"] * bool(schedule.race),
            *["--idle-timeout", "5s"] * schedule.idle_timeout,
            *["--setup", f"true || wget {self.source}/data.zip", "--min-download", "0.5"]
            * (schedule.bad_host in POOR_HOSTS),
            *["--checkpoint-dir", "state", "--", "--checkpoint"] * schedule.checkpoint,
        ]

    def _add_foreign_pod(self, number, world):
        """It bears the name that another machine would give the same run."""
        name, root = f"podguard-{launcher.RUN_ID}-1-foreign", world.root / "foreign"
        machine = replace(world.machines[0], number=0)
        pod = SimulatedPod(
            f"40000{number}",
            name,
            machine,
            1,
            0,
            "other",
            None,
            [],
            {},
            [],
            9,
            root,
            None,
            "/w",
            {},
        )
        with world.lock:
            world.add(pod)
        pod.visible_from = 0
        return pod

    def _run(self, function, *arguments):
        self.process = _processes.Process(target=function, args=(*self.setting, *arguments))
        self.process.start()
        while self.process.exitcode is None:
            self._wait(0)
            may_hang = function in (launcher.supervise, launcher.run_another)
            if time.monotonic() > self.deadline and may_hang:
                self.process.kill()
        return self.process.exitcode

    def _wait(self, seconds):
        until = time.monotonic() + seconds
        while True:
            time.sleep(0.02)
            with self._locked():
                self._meddle()
            if time.monotonic() >= min(until, self.deadline):
                return

    def _meddle(self):
        if self.schedule.race and not self.schedule.jobs:
            ours = (pod for pod in self.our_living_pods if launcher.RUN_ID in pod.name)
            self.races_with_both_up |= sum(pod.state == "running" for pod in ours) > 1
        for what, job, pod_id in self.entries:
            pod = self.pods.get(pod_id)
            world = next((each for each in self.worlds if pod_id in each.pods), None)
            if what == "started" and (pod_id, job) not in self.met:
                self.met.add((pod_id, job))
                self.bucket.note_start()
                event = self.midway.pop(0) if self.midway else ""
                if event == "launcher-dies":
                    self.process.kill()
                    self.left_alone = pod  # until the job has finished, and more has befallen it
                elif event and pod.state == "running":
                    world.strike(event, pod)
                    if self.schedule.trouble == "broke midway":
                        self.worlds[0].scenario = replace(self.worlds[0].scenario, balance=0)
                self._let_go(pod_id, job, after_an_exec=self.schedule.execs and not event)
            elif what == "finished" and self.afterwards and _knows_of_the_finish(pod):
                world.strike(self.afterwards, pod)
                self.afterwards = ""
                (self.folder / launcher.DEAF).unlink(missing_ok=True)
        early = self.folder / "project/outputs" / launcher.RUN_ID / "out/early"
        for go, process in self.execs.items():
            if self.schedule.awaits_a_copy and not early.exists():
                continue
            if time.monotonic() < self.not_before.get(go, 0):
                continue
            if process is None or process.exitcode is not None:
                go.touch()

    def _let_go(self, pod_id, job, *, after_an_exec):
        arguments = (*self.setting, self.run_ids[self.jobs.index(job)], job)
        process = _processes.Process(target=launcher.write_with_exec, args=arguments)
        go = self.folder / f"go-{pod_id}-{job}"
        if self.schedule.extends:
            self.not_before[go] = time.monotonic() + _FIRST_TIMEOUT + 1
            arguments = (*self.setting, launcher.RUN_ID)
            process = _processes.Process(target=launcher.extend, args=arguments)
        self.execs[go] = process if after_an_exec or self.schedule.extends else None
        if self.execs[go]:
            process.start()

    def _state(self):
        table = "batch_records" if self.schedule.jobs else "run_records"
        return self._query(f"SELECT state FROM {table} WHERE id = '{launcher.RUN_ID}'")[0][0]

    def _query(self, query):
        with closing(sqlite3.connect(self.folder / "state" / "runs.db")) as database:
            return database.execute(query).fetchall()

    def _judge_reuse(self):
        kinds = ("started", "rival", "stale")
        ours, rivals, stale = ({pod for what, pod in self.diary if what == kind} for kind in kinds)
        complaints = ["two runs shared a pod"] * bool(ours & rivals)
        late = _files_in(self.folder / "project/outputs" / launcher.KEEPER).get("by-exec")
        if late != b"exec" and any(each[:2] == ["exec", "keeper"] for each in self.entries):
            complaints.append("what exec wrote in the kept pod was lost")
        return complaints + ["the job found stale files"] * bool(stale)

    def _judge_budget(self):
        ours = (pod for pod in self.pods.values() if launcher.RUN_ID in pod.name)
        spent, budget = sum(pod.charge for pod in ours), self.schedule.budget or math.inf
        return [f"the budget was overspent, {spent / budget:.2f} times"] * (spent > budget)

    def _judge_job(self, job):
        run_id, kinds = self.run_ids[self.jobs.index(job)], ("started", "finished")
        events = [what for what, whose, _ in self.entries if what in kinds and whose == job]
        if "finished" not in events:
            could_have = self.schedule.must_finish and not self._was_refused_its_input(run_id)
            could_have = could_have and not self._came_too_late(run_id, events.count("started"))
            return ["the job could have finished, but did not"] * could_have
        complaints = []
        if events[-1] != "finished" or events.count("finished") > 1:
            complaints.append("a finished job ran again")
        if events.count("started") > 1 and not self.schedule.restartable:
            complaints.append("a job that may not start over ran again")
        found = [
            *map(_files_in, self.folder.glob(f"*/outputs/{run_id}")),
            self.bucket.results(run_id),
        ]
        on_volume = self.worlds[0].root.glob(f"volume-{_VOLUME}/.podguard/*/job")
        for folder in on_volume if self.schedule.afterwards == "pod-lost" else ():
            made = {n: c for n, c in _files_in(folder).items() if not n.endswith((".py", ".txt"))}
            made = {n: c for n, c in made.items() if n != "data/in"}
            found.append(made | _files_in(folder.parent / "side", "_elsewhere/parent/side/"))
        faults = min((self._faults_of(files, job) for files in found), key=len)
        return complaints + [f"results were lost or wrong: {', '.join(faults)}"] * bool(faults)

    def _faults_of(self, files, job):
        """Return the names under which these files differ from all that the job has left."""
        schedule, note = self.schedule, "_elsewhere/home/.cache/mine/note"
        made = ("out/late", "_elsewhere/parent/side/table.csv", note)
        expected = {"result": _result(job), "by-exec": b"exec", **dict.fromkeys(made, job.encode())}
        expected |= {"state/step": b"half"} if schedule.checkpoint else {}
        expected |= {"edited.txt": b"spoilt"} if job != "0" else {}
        pod = [pod for what, whose, pod in self.entries if (what, whose) == ("finished", job)][-1]
        # A stop from outside wipes the container's disk, and a kill may precede the last write.
        optional = {"edited.txt", *[note] * bool(schedule.afterwards)}
        optional |= set() if ["exec", job, pod] in self.entries else {"by-exec"}
        files = {
            n: c for n, c in files.items() if not re.match(r"\.before-|\.podguard/|state\.last", n)
        }
        names = (expected.keys() | files.keys()) - (optional - files.keys())
        return sorted(name for name in names if files.get(name) != expected.get(name))

    def _came_too_late(self, run_id, starts):
        """Whether a pod met its limit before the user, or the user's new limit, had reached it."""
        rows = self._query("SELECT document FROM run_records")
        runs = {run["id"]: run for run in (json.loads(document) for (document,) in rows)}
        if not (run := runs.get(run_id)):
            return False
        outcome = run["conclusion"] and run["conclusion"]["outcome"]
        if self.schedule.dev:
            opened = sum(each["job"]["kind"] != "not-started" for each in run["attempts"])
            return outcome == "idle" and starts < opened
        return self.schedule.extends and outcome == "timeout" and not run["limits_in_the_pod"]

    def _was_refused_its_input(self, run_id):
        if not (self.schedule.cuts_off_later_jobs and self.has_finished):
            return False
        return "The inputs cannot be fetched" in self.debug_log(run_id)

    def debug_log(self, run_id):
        return "".join(
            path.read_text() for path in self.folder.glob(f"state/runs/{run_id}/debug.log")
        )

    def _judge_checkpoint(self):
        return [f"resumed from {state}" for state in self.resumed_from if state != "whole"]

    def _judge_secrecy(self):
        files = [
            self.folder / "diary",
            self.folder / "launcher.log",
            *self.folder.glob("state/**/*"),
        ]
        places = {
            str(path.relative_to(self.folder)): path.read_bytes()
            for path in files
            if path.is_file()
        }
        stored = {name: data for name, data in places.items() if self._state() == "ended"}
        calls = [(call.target, call.body) for world in self.worlds for call in world.calls]
        places["a request"] = repr(calls).encode()
        stored["a request"] = places["a request"]
        complaints = [
            f"the key is in {n}" for n, data in places.items() if ACCOUNT_KEY.encode() in data
        ]
        return complaints + [
            f"the bucket's key is in {n}" for n, data in stored.items() if SECRET.encode() in data
        ]
