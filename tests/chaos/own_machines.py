"""Draws, plays and judges a schedule on two hosts behind a real sshd."""

import json
import multiprocessing
import random
import sqlite3
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from tests.support import results_in, write
from tests.support.hosts import STRANGER, Network

from . import launcher

STEPS, STEPS_OF_A_BATCH = 60, 180  # about as many as each takes without faults
JOB = """\
import fcntl, glob, os, socket, sys, time
diary, job = os.environ["DIARY"], os.environ.get("JOB", "0")
pod = f"{socket.gethostname()}-{os.environ['PODGUARD_RUN_ID']}-{os.environ['PODGUARD_ATTEMPT']}"
def note(what, detail):
    with open(f"{diary}/diary", "a") as file:
        file.write(f"{what} {job} {detail}\\n")
gpu = open(f"/tmp/gpu-{os.environ['CUDA_VISIBLE_DEVICES']}", "w")
try:
    fcntl.flock(gpu, fcntl.LOCK_EX | fcntl.LOCK_NB)
except OSError:
    note("shared", pod)
if os.path.exists("result") and open("result").read() != job * 300_000:
    note("stale", pod)
os.system("(env -i setsid sleep 900 >/dev/null 2>&1 &); mkdir -p out; ln -sfn ~/data data")
open("out/early", "w").write(job), open(os.path.expanduser(f"~/by-the-job-{job}"), "w")
if "--checkpoint" in sys.argv:
    for path in glob.glob("state/step"):
        note("resumed", open(path).read() or "nothing")
    os.makedirs("state", exist_ok=True)
    open("state/step", "w").write("whole")
    time.sleep(0.8)
    saving = open("state/step", "wb", buffering=0)
    saving.write(b"half")
note("started", f"{pod} {os.environ['PODGUARD_GUEST']}")
while not os.path.exists(f"{diary}/go-{pod}"):
    time.sleep(0.02)
os.rename("out/early", "out/late"), os.unlink("data")
with open("result", "w") as file:
    file.write(job * 300_000)
note("finished", pod)
sys.exit(int(os.environ["CODE"]))
"""
_KILLS = {
    "crash": "for s in STOP KILL; do pkill -$s -P $1; kill -$s $1 $(grep -alsz GUEST=$2$ /proc/*/environ | cut -d/ -f3); done",  # noqa: E501
    "agent-killed": "pkill -KILL -o -P $1",
    "keeper-killed": "kill -KILL $1",
}
_ENDS_THE_JOB = ("crash", "agent-killed")
_BYSTANDERS = ("sleep 901", "sleep 902", "sleep 600")
_processes = multiprocessing.get_context("forkserver")


@dataclass(frozen=True)
class HostSchedule:
    kills: tuple[int, ...] = ()
    """For each supervisor in turn, the step at which it is killed."""
    cuts: tuple[int, ...] = ()
    """The steps of each supervisor just after which its connections are cut."""
    downtime: float = 0
    midway: tuple[str, ...] = ()
    """What befalls each pod in turn while its job runs."""
    afterwards: str = ""
    """What befalls the first pod whose job has finished."""
    bad_card: str = ""
    cancel_at: int | None = None
    restartable: bool = True
    checkpoint: bool = False
    exit_code: int = 0
    jobs: int = 0
    shared_home: bool = False

    @property
    def must_finish(self):
        is_killed = not self.restartable and set(self.midway) & set(_ENDS_THE_JOB)
        return not (self.cancel_at or is_killed)


def draw(seed):
    chance = random.Random(f"hosts {seed}")
    jobs = 3 if chance.random() < 0.2 else 0
    steps, restartable = STEPS_OF_A_BATCH if jobs else STEPS, chance.random() < 0.7
    kills = tuple(chance.randint(1, steps) for _ in range(chance.choice([1, 1, 2, 3])))
    events = [*_KILLS, "cut", "outage", "outage", "launcher-dies"]
    return HostSchedule(
        kills=kills,
        cuts=tuple(chance.sample(range(1, steps), chance.randint(1, 5))),
        downtime=chance.choice([0, 0, 0.5, 4]),
        midway=tuple(chance.choices(events, k=chance.choice([0, 1, 1, 2]))),
        afterwards=chance.choice(["", "", "crash", "agent-killed", "outage"]),
        bad_card=chance.choice(["ecc", "wrong-results"]) if chance.random() < 0.2 else "",
        cancel_at=chance.randint(1, kills[0]) if chance.random() < 0.1 else None,
        restartable=restartable,
        checkpoint=restartable and chance.random() < 0.4,
        exit_code=0 if jobs else chance.choice([0, 0, 0, 3]),
        jobs=jobs,
        shared_home=chance.random() < 0.3,
    )


def play(schedule, safeguard=None, patience=300):
    """Return what went wrong, which should be nothing, and some figures."""
    with tempfile.TemporaryDirectory() as folder, Network() as network:
        game = _Game(schedule, safeguard, Path(folder), network, time.monotonic() + patience)
        complaints, log = game.play(), game.debug_log()
        return complaints, {
            "on SSH hosts": 1,
            "their kills": game.kills,
            "their cut connections": log.count("the connection was cut"),
            "their creates without an answer": log.count('"event": "unclear"'),
            "their pods started again": log.count('"event": "reviving"'),
            "their finished jobs": len(game.noted("finished")),
        }


class _Game:
    def __init__(self, schedule, safeguard, folder, network, deadline):
        self.schedule, self.folder, self.deadline = schedule, folder, deadline
        options = {"torch": False, "count": 2, "home": "lab" if schedule.shared_home else None}
        network.add("alpha", fault=schedule.bad_card, **options), network.add("beta", **options)
        self.hosts, self.diary = network.hosts, network.folder / "diary/diary"
        env = {"PODGUARD_HOME": str(folder / "state"), "HOME": str(folder), **network.variables}
        self.setting = (folder, env, safeguard)
        self.jobs = [str(number) for number in range(1, schedule.jobs + 1)] or ["0"]
        self.midway, self.afterwards = list(schedule.midway), schedule.afterwards
        self.kills, self.process, self.met, self.down = 0, None, {}, {}

    def noted(self, kind):
        lines = (line.split(" ") for line in self.diary.read_text().split("\n")[:-1])
        return [rest for what, *rest in lines if what == kind]

    def debug_log(self):
        return "".join(path.read_text() for path in self.folder.glob("state/runs/*/debug.log"))

    def play(self):
        write({"diary": ""}, self.diary.parent)
        write({"project/job.py": JOB}, self.folder)
        self.diary.chmod(0o666)
        self._add_bystanders()
        others = {name: host.pods() for name, host in self.hosts.items()}
        files = {name: host.files() for name, host in self.hosts.items()}
        assert self._run(launcher.plan, self._arguments()) == 0
        self._supervise()
        complaints = ["the run never ended"] * (self._state() != "ended")
        self._wait(0)
        for name, host in self.hosts.items():
            complaints += self._judge_host(host, others[name], files[name])
        complaints += dict.fromkeys(each for job in self.jobs for each in self._judge_job(job))
        complaints += ["two jobs shared a GPU"] * bool(self.noted("shared"))
        complaints += ["the job found stale files"] * bool(self.noted("stale"))
        return complaints + [f"resumed from {s}" for _, s in self.noted("resumed") if s != "whole"]

    def _add_bystanders(self):
        for host in self.hosts.values():
            host.run("sh", "-c", "mkdir -p ~/data; echo mine > ~/data/file")
            host.run("sh", "-c", "sleep 901 >/dev/null 2>&1 &")
            host.run("sh", "-c", "sleep 902 >/dev/null 2>&1 &", user=STRANGER)
            assert self._run(launcher.start_a_foreign_pod, host.name) == 0

    def _arguments(self):
        schedule = self.schedule
        batch = ["--each", f"n={','.join(self.jobs)}", "--env", "JOB={n}", "--parallel", "2"]
        return [
            *("job.py", "--host", "alpha,beta", "--max-attempts", "15", "--linger", "2s"),
            *("--env", f"DIARY={self.diary.parent}", "--env", f"CODE={schedule.exit_code}"),
            *("--wait", "5m", *["--restartable"] * schedule.restartable),
            *batch * bool(schedule.jobs),
            *["--checkpoint-dir", "state", "--", "--checkpoint"] * schedule.checkpoint,
        ]

    def _supervise(self):
        """Start supervisors until the run has ended, as a user would with `attach`."""
        kills, cancel = iter(self.schedule.kills), self.schedule.cancel_at
        while self._state() != "ended" and time.monotonic() < self.deadline:
            steps = {"kill": next(kills, None), "cancel": cancel, "cut": self.schedule.cuts}
            cancel = None
            if self._run(launcher.supervise, steps) < 0:
                self.kills += 1
                self._wait(self.schedule.downtime)

    def _run(self, function, *arguments):
        self.process = _processes.Process(target=function, args=(*self.setting, *arguments))
        self.process.start()
        while self.process.exitcode is None:
            self._act()
            if time.monotonic() > self.deadline:
                self.process.kill()
            self.process.join(0.03)
        return self.process.exitcode

    def _wait(self, seconds):
        until = time.monotonic() + seconds
        while time.monotonic() < until or self.down:
            self._act(), time.sleep(0.03)

    def _act(self):
        for name in [name for name, until in self.down.items() if time.monotonic() > until]:
            (self.hosts[name].folder / "down").unlink()
            del self.down[name]
        for _, pod, folder in self.noted("started"):
            if pod not in self.met:
                self.met[pod] = Path(folder)
                event = self.midway.pop(0) if self.midway else ""
                self._strike(event, pod)
                if event not in _ENDS_THE_JOB:
                    (self.diary.parent / f"go-{pod}").touch()
        for _, pod in self.noted("finished") if self.afterwards else ():
            if pod in self.met and (self.met[pod] / "volume/.podguard/run/finished.json").exists():
                self._strike(self.afterwards if not self.schedule.jobs else "cut", pod)
                self.afterwards = ""
                break

    def _strike(self, event, pod):
        host, folder = self.hosts[pod.partition("-")[0]], self.met[pod]
        if event in _KILLS:
            try:
                keeper = json.loads((folder / "keeper.json").read_text())[1]
            except FileNotFoundError:
                return
            host.run("bash", "-c", _KILLS[event], "bash", keeper, folder)
        if event == "outage":
            (host.folder / "down").touch()
            self.down[host.name] = time.monotonic() + 4
        if event in ("outage", "cut"):
            host.cut()
        if event == "launcher-dies":
            self.process.kill()

    def _state(self):
        table = "batch_records" if self.schedule.jobs else "run_records"
        with closing(sqlite3.connect(self.folder / "state/runs.db")) as database:
            query = f"SELECT state FROM {table} WHERE id = '{launcher.RUN_ID}'"
            return database.execute(query).fetchone()[0]

    def _judge_host(self, host, foreign_pods, files):
        def running():
            return [*host.processes(), *host.processes(STRANGER)]

        def ours():
            return [e for e in running() if e not in _BYSTANDERS and "podguard-test-" not in e]

        until = time.monotonic() + 20  # a steward ends with its connection
        while ours() and time.monotonic() < until:
            time.sleep(0.2)
        complaints = [f"a process was left on {host.name}: {each[:50]}" for each in ours()]
        complaints += [f"{host.name} lost `{each}`" for each in {*_BYSTANDERS} - {*running()}]
        complaints += [f"{host.name} has {host.pods()}"] * (host.pods() != sorted(foreign_pods))
        now = {path: each for path, each in host.files().items() if "by-the-job" not in path.name}
        complaints += [f"files of the user's were touched on {host.name}"] * (now != files)
        ran = {job for job, pod, _ in self.noted("started") if pod.startswith(host.name)}
        is_kept = all((host.home / f"by-the-job-{job}").exists() for job in ran)
        return complaints + ["what a job wrote at home was removed"] * (not is_kept)

    def _judge_job(self, job):
        lines = (line.split(" ") for line in self.diary.read_text().splitlines())
        events = [w for w, whose, *_ in lines if whose == job and w in ("started", "finished")]
        if "finished" not in events:
            return ["the job could have finished, but did not"] * self.schedule.must_finish
        complaints = []
        if events[-1] != "finished" or events.count("finished") > 1:
            complaints.append("a finished job ran again")
        if events.count("started") > 1 and not self.schedule.restartable:
            complaints.append("a job that may not start over ran again")
        run_id = launcher.RUN_ID + f"-{job}" * (job != "0")
        found = results_in(self.folder / "project/outputs" / run_id)
        aside = (".before-", "state.last")
        files = {
            name: path.read_text() for name, path in found.items() if not name.startswith(aside)
        }
        expected = {"result": job * 300_000, "out/late": job}
        expected |= {"state/step": "half"} if self.schedule.checkpoint else {}
        wrong = sorted(n for n in files.keys() | expected if files.get(n) != expected.get(n))
        return complaints + [f"results were lost or wrong: {', '.join(wrong)}"] * bool(wrong)
