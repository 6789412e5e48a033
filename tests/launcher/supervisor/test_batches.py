"""--each: many jobs from one plan, on few pods and under one budget."""

import json
import os
import signal
import sqlite3
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from podguard.model.store import Store
from podguard.providers.sim.scenario import Fault, GpuSpec, HostSpec, ImageSpec, Volume
from podguard.providers.sim.world import ACCOUNT_KEY
from tests.support import eventually, write
from tests.support.plans import dry_run, refusal
from tests.support.rentals import (
    A40,
    BLACKWELL,
    RTX_4090,
    SLEEPS,
    kill_the_launcher,
    podguard,
    podguard_json,
    run_job,
    start,
    wait_for,
)
from tests.support.schemas import conforms

slow = pytest.mark.slow
ECHOES = """\
import json, os, sys
json.dump([*sys.argv[1:], os.environ.get("V")], open("seen", "w"))
"""
A_SECOND = 0.44 / 3600
"""The dollars for one on the cheapest pod."""


def batch(source, values, *options, arguments=("{n}",)):
    return run_job(source, "--each", f"n={values}", *options, "--", *arguments)


def outcomes(report):
    return [job["outcome"] for job in report["jobs"]]


def seen(report):
    return [json.loads(Path(job["results"], "seen").read_text()) for job in report["jobs"]]


def attached(batch_id):
    return json.loads(podguard("attach", batch_id, "--json").stdout.splitlines()[-1])


def spent(simulator):
    return sum(pod.charge for pod in simulator.world.pods.values())


def start_batch(source, values, *options, ready=1):
    """Start jobs that print `ready`, and return the command and the id once so many have."""
    write({"job.py": source})
    process = start("job.py", "--each", f"n={values}", *options, "--", "{n}")
    for _ in range(ready):
        assert process.stdout.readline().endswith("] ready\n"), process.communicate()
    return process, Store().batches()[-1].id


def once_all_have_begun(count):
    """Return lines of Python that wait until so many jobs have come as far."""
    folder = Path("../begun").absolute()
    folder.mkdir(exist_ok=True)
    return (
        f"import os, sys, time\nopen(os.path.join({str(folder)!r}, sys.argv[1]), 'w').close()\n"
        f"while len(os.listdir({str(folder)!r})) < {count}: time.sleep(0.02)\n"
    )


def test_every_combination_runs_on_one_pod_with_its_values_as_text(cloud):
    simulator = cloud()
    odd = ["1e-3", "a, $(b) {m} 'c'"]
    done = run_job(
        ECHOES + "print('out', end=''); print('1%\\r99%', file=sys.stderr)",
        *("--each", "n=1e-3,a\\, $(b) {m} 'c'", "--each", "m=007,-x", "--env", "V=<{m}>"),
        *("--setup", "echo once >> ~/setups && test $(wc -l < ~/setups) = 1"),
        *("--", "--n={n}", '{"m": {m}, "k": {k}}', "${n}{}"),
    )
    assert done.returncode == 0, done.stderr
    assert seen(done.report) == [
        [f"--n={n}", f'{{"m": {m}, "k": {{k}}}}', "${n}{}", f"<{m}>"]
        for n in odd
        for m in ("007", "-x")
    ]
    assert done.stdout == "[1] out\n[2] out\n[3] out\n[4] out\n"
    assert "[3] 99%\n" in done.stderr
    last, batch_id = done.report["jobs"][-1], done.report["id"]
    assert last["settings"] == {"n": odd[1], "m": "-x"}
    row = next(line for line in done.stderr.splitlines() if line.startswith(last["id"]))
    assert row.split()[-4:] == ["-x", "succeeded", row.split()[-2], f"outputs/{batch_id}-4"]
    assert (len(simulator.world.pods), conforms("batch", done.report)) == (1, True)
    assert podguard("logs", "--tail", "0", batch_id).stdout == ""
    assert podguard("logs", batch_id[:4]).stdout == done.stdout
    assert podguard("logs", last["id"]).stdout == "out"
    listed = podguard_json("ps", batch_id)
    assert conforms("lists", listed)
    assert [run["settings"] for run in listed["runs"]][::-1] == [
        job["settings"] for job in done.report["jobs"]
    ]
    assert len(podguard("ps", "--all").stdout.splitlines()) == 2
    assert "is a batch; name one of its jobs" in podguard("exec", batch_id, "--", "true").stderr


@slow
def test_twelve_settings_finish_on_three_pods_despite_a_wrong_gpu_and_an_outbid(cloud):
    simulator = cloud(
        provider="vast",
        gpus=(
            GpuSpec(BLACKWELL, 0.3, hosts=(HostSpec(),) * 4),
            GpuSpec(A40, 0.4, hosts=(HostSpec(),) * 5),
        ),
        images=(ImageSpec(torch="2.4.1+cu124"),),
        faults=(Fault("outbid", when="outbid me"),),
    )
    source = f"""import os, sys, time, torch
assert torch.ones(2, device="cuda").sum() == 2
sys.argv[1] = "-".join(sys.argv[1:])
if sys.argv[1] == "0.1-2" and os.environ["PODGUARD_ATTEMPT"] == "1":
    print("outbid", "me", flush=True), time.sleep(60)
{once_all_have_begun(3)}{ECHOES}"""
    each = ("--each", "lr=0.1,0.01,0.001", "--each", "seed=1,2,3,4")
    done = run_job(source, *each, "--parallel", "3", "--spot", "--", "{lr}", "{seed}")
    assert (done.returncode, outcomes(done.report)) == (0, ["succeeded"] * 12), done.stderr
    attempts = [
        a for run in podguard_json("ps", done.report["id"])["runs"] for a in run["attempts"]
    ]
    pods = {
        reason: {attempt["pod"] for attempt in attempts if attempt["reason"] == reason}
        for reason in ("rejected", "outbid", "finished")
    }
    assert [len(each) for each in pods.values()] == [1, 1, 3], done.stderr
    assert len(simulator.world.pods) == 5
    assert [value[0] for value in seen(done.report)][:2] == ["0.1-1", "0.1-2"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--each n=1,2 --each m=1 -- {n}", "--each m is never used"),
        ("--each n=1,2 -- ${n}", "--each n is never used"),
        ("--each n=1,2 --env V={n} --env V=1", "--each n is never used"),
        ("--each n=1 --each n=2 -- {n}", "given twice"),
        ("--each 1n=1 -- {1n}", "'1n' is not a name"),
        ("--each n=1,2 --collect out/{n} -- {n}", "not in --collect"),
        ("--each n=1,2 --env USE_{n}=1 -- {n}", "not in a variable's name"),
        ("--each n=1,2 --parallel 51 -- {n}", "--parallel can be 50 at most"),
        ("--each n=1,2 --volume v --checkpoint-dir /workspace/c -- {n}", "all jobs would share"),
        (f"--each n=1,{ACCOUNT_KEY} -- {{n}}", "holds your account key"),
        (
            " ".join(
                f"--each {name}=1,2,3,4,5,6,7,8,9,10 --env {name}={{{name}}}"
                for name in "abcdefghijkl"
            ),
            "makes 1,000,000,000,000 jobs, and a batch can have 1,000",
        ),
    ],
)
def test_a_batch_that_makes_no_sense_is_refused(cloud, options, words):
    cloud()
    write({"job.py": ""})
    assert words in refusal("job.py", *options.split())


def test_values_are_checked_as_the_first_jobs_are(cloud):
    cloud()
    write({"a.py": "", "b.py": "def"})
    assert "b.py, line 1" in refusal("--each", "s=a,b", "--", "python", "{s}.py")
    assert "c.py, but there is no" in refusal("--each", "s=a,c", "--", "python", "{s}.py")
    done = podguard("run", "a.py", "--each", "n=1,", "--", "{n}")
    assert (done.returncode, "has an empty value" in done.stderr) == (2, True)
    done = podguard(
        "schedule", "add", "a", "--cron", "@daily", "--", "a.py", "--each", "n=1", "--env", "N={n}"
    )
    assert "a schedule starts one run" in done.stderr


def test_what_looks_like_a_slip_is_pointed_out(cloud):
    cloud()
    write({"job.py": ""})
    each = ("--each", "l=[1,2],[3]", "--each", "lr=(1\\,2)")
    plan = dry_run("job.py", *each, "--", "{l}{lr}", "{sead}", "{lr:.0e}", "${x} {loss:.2f} {}")
    assert [warning[:28] for warning in plan.warnings] == [
        "{sead} stands for no value o",
        "{lr:.0e} stands for no value",
        "--each l has the value '[1'.",
    ]


def test_the_plan_counts_every_job_and_takes_lists_from_the_settings_file(cloud):
    cloud()
    write({"job.py": ""})
    alone = dry_run("job.py")
    write({"podguard.toml": '[each]\nopt.lr = ["a,b", "", 3]\nm = "x,y"'})
    plan = dry_run("job.py", "--parallel", "4", "--", "{opt.lr}", "{m}")
    assert plan.jobs == [{"opt.lr": lr, "m": m} for lr in ("a,b", "", "3") for m in "xy"]
    assert "6, 4 at a time: opt.lr = a,b, '', 3; m = x, y" in plan.text
    assert plan.worst_case_usd == pytest.approx(6 * alone.worst_case_usd, abs=0.05)


@slow
def test_all_jobs_get_the_project_as_it_was_and_nothing_of_each_other(cloud):
    cloud()
    write({"input": "as it was", "gone": ""})
    source = f"""print("ready", flush=True)
{wait_for("../go")}import json, sys
json.dump([open("input").read(), *sorted(os.listdir())], open(f"../{{sys.argv[1]}}", "w"))
os.replace(f"../{{sys.argv[1]}}", "seen"), open("input", "w").write("spoilt"), os.remove("gone")"""
    process, batch_id = start_batch(source, "1,2,3")
    write({"input": "edited at home", "new": "", "../go": ""})
    process.communicate()
    report = attached(batch_id)
    assert seen(report) == [["as it was", "gone", "input", "job.py"]] * 3


@slow
@pytest.mark.parametrize(
    ("options", "left"),
    [((), []), (("--collect", "out"), []), (("--cache", "data"), ["data/set.zip"])],
)
def test_no_job_finds_anothers_results_however_they_are_named(cloud, options, left):
    cloud()
    source = """import glob, json, os
found = sorted(name for name in glob.glob("**/*.*", recursive=True) if name != "job.py")
for name in ("out/data/log.txt", "out/all.zip", "data/set.zip", "set.tar", "best.pth.tar"):
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True), open(name, "w").write("1")
print(json.dumps(found))"""
    assert batch(source, "1,2", *options).stdout == f"[1] []\n[2] {json.dumps(left)}\n"


@slow
def test_two_jobs_that_each_meet_a_full_host_both_move_on(cloud):
    full = HostSpec(fault="host-disk-full")
    cloud(gpus=(GpuSpec(A40, 0.4, hosts=(full, HostSpec(), full, HostSpec())),))
    done = batch(once_all_have_begun(2), "1,2", "--parallel", "2", "--timeout", "1m")
    assert outcomes(done.report) == ["succeeded"] * 2, done.stderr


@slow
def test_a_share_too_small_for_a_pods_traffic_waits_for_one_that_has_paid_it(cloud):
    simulator = cloud(provider="vast")
    done = batch("", "1,2,3", "--parallel", "3", "--budget", "0.1")
    assert (outcomes(done.report), len(simulator.world.pods)) == (["succeeded"] * 3, 1), done.stderr


@slow
def test_waiting_jobs_outlast_the_replacement_of_the_only_pod(cloud):
    simulator = cloud(gpus=(GpuSpec(A40, 0.4),), faults=(Fault("no-capacity", times=2, skip=1),))
    source = f"print('ready', flush=True)\n{wait_for('../go')}"
    process, batch_id = start_batch(source, "1,2,3", "--parallel", "3", "--restartable")
    eventually(lambda: sum(bool(run.waiting_since) for run in Store().jobs_of(batch_id)) == 2)
    with simulator.world.lock:
        simulator.world.faults = [Fault("no-capacity", times=10**6, skip=4)]
        simulator.world.delete(simulator.world.living[0], "fault")
    Path("../go").touch()
    assert (process.communicate() and process.returncode, len(simulator.world.pods)) == (0, 2)


@slow
def test_setup_runs_again_only_if_the_jobs_variables_differ(cloud):
    cloud()
    source = "import os, shutil; shutil.copy(os.path.expanduser('~/setups'), 'setups')"
    options = ("--each", "m=x,y", "--env", "SIZE={n}", "--cache", "~/setups")
    done = batch(source, "1,2", *options, "--setup", "echo $SIZE >> ~/setups", arguments=("{m}",))
    assert Path(done.report["jobs"][-1]["results"], "setups").read_text().split() == ["1", "2"]


@slow
def test_one_failure_leaves_the_rest_to_run_and_gives_the_exit_code(cloud, webhook):
    cloud()
    url, posts = webhook
    secret = ("--env", "TOKEN=hunter2-{n}", "--notify", f"{url}/hunter2", "--name", "sweep")
    done = batch("import sys; sys.exit(int(sys.argv[1]))", "0,7,0", *secret)
    assert (done.returncode, outcomes(done.report)) == (7, ["succeeded", "failed", "succeeded"])
    assert "Of 3 jobs: 2 succeeded, 1 failed." in done.stderr
    assert [(post["id"], post["exit_code"]) for post in posts] == [(done.report["id"], 7)]
    assert podguard("attach", "sweep").returncode == 7
    stored = [path for path in Path(os.environ["PODGUARD_HOME"]).rglob("*") if path.is_file()]
    eventually(lambda: not any(b"hunter2" in path.read_bytes() for path in stored if path.exists()))
    assert not [path for path in stored if path.suffix in (".gz", ".pyz")]


@slow
@pytest.mark.parametrize("parallel", ["1", "3"])
def test_jobs_that_all_fail_stop_the_batch(cloud, parallel):
    simulator = cloud()
    source = "import sys; raise KeyError(f'no option {sys.argv[1]} at {id(sys)}')"
    done = batch(source, ",".join("abcdefghijklmnopqrst"), "--parallel", parallel)
    assert (done.returncode, done.report["outcome"]) == (1, "failed")
    assert 3 <= outcomes(done.report).count("failed") <= 2 + int(parallel)
    assert outcomes(done.report).count("not-started") >= 14
    assert "failed before any had succeeded, so no more were started" in done.stderr
    assert len(simulator.world.pods) <= int(parallel)


@slow
def test_failures_after_a_success_do_not_stop_the_batch(cloud):
    cloud()
    done = batch(
        "import sys; assert sys.argv[1] == 'good'",
        "good,bad",
        "--each",
        "m=1,2,3,4",
        arguments=("{n}", "{m}"),
    )
    assert outcomes(done.report) == ["succeeded"] * 4 + ["failed"] * 4


@slow
def test_a_broken_setup_is_paid_for_once(cloud):
    simulator = cloud()
    done = batch("", "1,2,3,4", "--parallel", "4", "--setup", "exit 1")
    assert (done.returncode, len(simulator.world.pods)) == (84, 1)
    assert outcomes(done.report) == ["setup-failed", *["not-started"] * 3]


@slow
def test_with_no_gpu_to_be_had_the_batch_ends_with_its_first_job(cloud):
    cloud(gpus=(GpuSpec(A40, 0.4, stock="NONE"),))
    done = batch("", "1,2,3", "--parallel", "2")
    assert (done.returncode, outcomes(done.report)) == (85, ["no-pod", *["not-started"] * 2])


@slow
@pytest.mark.parametrize("fault", ["no-capacity", "declined"])
def test_jobs_that_get_no_pod_of_their_own_wait_for_one_that_works(cloud, fault):
    simulator = cloud(provider="vast", faults=(Fault(fault, times=10**6, skip=1),))
    source = f"print('ready', flush=True)\n{wait_for('../go')}"
    process, batch_id = start_batch(source, "1,2,3,4", "--parallel", "3")
    eventually(lambda: sum(bool(run.waiting_since) for run in Store().jobs_of(batch_id)) == 2)
    Path("../go").touch()
    errors = process.communicate()[1]
    assert (process.returncode, len(simulator.world.pods)) == (0, 1), errors
    assert "Waiting for another job's pod" in errors


@slow
def test_a_long_job_gets_the_money_that_short_ones_leave(cloud):
    simulator = cloud()
    budget = 75 * A_SECOND
    source = "import sys, time; time.sleep(int(sys.argv[1]))"
    done = batch(source, "26,0,0", "--parallel", "3", "--budget", str(budget))
    assert outcomes(done.report) == ["succeeded"] * 3, done.stderr
    assert done.report["jobs"][0]["cost_usd"] > budget / 3
    assert spent(simulator) <= budget


@slow
def test_the_budget_ends_the_jobs_and_starts_no_more(cloud):
    simulator = cloud()
    budget = 64 * A_SECOND
    done = batch(SLEEPS, "1,2,3,4", "--parallel", "2", "--budget", str(budget))
    assert (done.returncode, done.report["outcome"]) == (86, "over-budget")
    assert outcomes(done.report) == ["over-budget"] * 2 + ["not-started"] * 2
    assert budget / 2 < spent(simulator) <= budget
    assert len(list(Path("outputs").glob("*/partial"))) == 2


@slow
def test_the_pods_hold_the_budget_without_the_launcher(cloud):
    simulator = cloud()
    budget = 78 * A_SECOND
    options = ("--parallel", "3", "--budget", str(budget), "--linger", "1s")
    process, batch_id = start_batch(SLEEPS, "1,2,3,4", *options, ready=3)
    kill_the_launcher(process, batch_id)
    eventually(lambda: [pod.state for pod in simulator.world.living] == ["stopped"] * 3)
    assert spent(simulator) <= budget
    report = attached(batch_id)
    assert outcomes(report) == ["over-budget"] * 3 + ["not-started"]


@slow
@pytest.mark.parametrize("command", ["attach", "sweep"])
def test_a_batch_outlives_its_terminal_and_its_supervisor(cloud, command):
    simulator = cloud()
    diary = Path("../diary").absolute()
    source = f"print('ready', flush=True)\n{wait_for('../go')}"
    source += f"import sys; print(sys.argv[1], file=open({str(diary)!r}, 'a'))"
    process, batch_id = start_batch(source, "1,2,3,4,5", "--parallel", "2", ready=2)
    assert "running; 0 of 5 jobs done" in podguard("ps").stdout
    kill_the_launcher(process, batch_id)
    eventually(lambda: podguard_json("ps")["batches"][0]["state"] == "unwatched")
    Path("../go").touch()
    assert podguard(command, *[batch_id] * (command == "attach")).returncode == 0
    eventually(lambda: Store().batch(batch_id).ended)
    assert (sorted(diary.read_text().split()), len(simulator.world.pods)) == ([*"12345"], 2)


@slow
@pytest.mark.parametrize("how", ["cancel", "cancel --all", "Ctrl-C"])
def test_a_cancelled_batch_collects_what_there_is_and_starts_no_more(cloud, how):
    cloud()
    process, batch_id = start_batch(SLEEPS, "1,2,3", "--parallel", "2", ready=2)
    if how == "Ctrl-C":
        process.send_signal(signal.SIGINT)
    else:
        done = podguard(*how.split(), *[batch_id] * (how == "cancel"))
        assert done.stdout == f"Batch {batch_id}: cancelled. No pod is left.\n"
    process.communicate()
    assert process.returncode == (130 if how == "Ctrl-C" else 143)
    assert outcomes(attached(batch_id)) == ["cancelled", "cancelled", "not-started"]
    assert len(list(Path("outputs").glob("*/partial"))) == 2


@slow
def test_one_job_can_be_cancelled_and_resumed_alone(cloud):
    cloud()
    source = """import os, sys, time
if os.path.exists("state") or sys.argv[1] == "2":
    sys.exit(print("done", *sys.argv[1:]))
os.mkdir("state"), open("state/step", "w").write("1"), print("ready"), time.sleep(600)"""
    process, batch_id = start_batch(source, "1,2", "--checkpoint-dir", "state", "--name", "sweep")
    assert podguard("cancel", f"{batch_id}-1").returncode == 0
    assert (process.communicate()[0], process.returncode) == ("[2] done 2\n", 143)
    assert podguard("run", "--resume", f"{batch_id}-1").stdout == "done 1\n"
    assert podguard("run", "--resume", "sweep").stdout == "[1] done 1\n"


@slow
def test_a_batch_takes_a_kept_pod_and_keeps_one_in_turn(cloud):
    simulator = cloud()
    write({"same": "1", "edited": "1"})
    run_job("", "--keep", "10m")
    write({"edited": "2"})
    source = once_all_have_begun(2) + "print(open('same').read(), open('edited').read())"
    done = batch(source, "1,2,3", "--parallel", "2", "--keep", "10m")
    assert sorted(done.stdout.splitlines()) == ["[1] 1 2", "[2] 1 2", "[3] 1 2"], done.stderr
    assert (len(simulator.world.pods), len(simulator.world.living)) == (2, 1)
    assert f"`podguard cancel {done.report['id']}` deletes it" in done.stderr
    after = batch("print(open('same').read())", "1", "--keep", "10m")
    assert (after.stdout, len(simulator.world.pods)) == ("[1] 1\n", 2)
    assert podguard("cancel", after.report["id"]).returncode == 0


@slow
@pytest.mark.parametrize("is_discarded", [False, True])
def test_a_pod_that_holds_results_keeps_its_place_until_it_is_seen_to(cloud, is_discarded):
    simulator = cloud()
    source = f"print('ready', flush=True)\n{wait_for('../go')}open('result', 'w').write('1')"
    process, batch_id = start_batch(source, "1,2")
    write({f"outputs/{batch_id}-1": "in the way", "../go": ""})
    errors = process.communicate()[1]
    assert (process.returncode, f"`podguard attach {batch_id}` goes on" in errors) == (85, True)
    assert [pod.state for pod in simulator.world.pods.values()] == ["stopped"]
    assert podguard_json("ps")["batches"][0]["state"] == "held"
    os.remove(f"outputs/{batch_id}-1")
    if is_discarded:
        assert podguard("cancel", "--discard", f"{batch_id}-1").returncode == 0
        eventually(lambda: Store().batch(batch_id).ended)
    else:
        assert podguard("attach", batch_id).returncode == 0
    assert len(list(Path("outputs").glob("*/result"))) == 2 - is_discarded


@slow
def test_a_sweep_posts_the_report_of_a_batch_that_was_killed_as_it_ended(cloud, serve):
    cloud()
    posts, may_answer = [], threading.Event()
    url = serve(lambda request: (posts.append(1), may_answer.wait(60), (200, {}, b""))[2])
    process, batch_id = start_batch("print('ready')", "1", "--notify", url)
    eventually(lambda: posts)
    kill_the_launcher(process, batch_id)
    may_answer.set()
    eventually(lambda: podguard("sweep") and Store().batch(batch_id).announced)
    assert (len(posts), Store().batch(batch_id).request.notify) == (2, "")


@slow
def test_faulty_hosts_are_not_rented_for_other_jobs(cloud):
    gpus = (GpuSpec(A40, 0.4, hosts=(HostSpec(fault="ecc"),)), GpuSpec(RTX_4090, 0.9))
    simulator = cloud(gpus=gpus)
    done = batch(once_all_have_begun(3), "1,2,3", "--parallel", "3")
    faulty = [pod for pod in simulator.world.pods.values() if pod.machine.host.fault]
    assert (done.returncode, len(faulty)) == (0, 2)  # both for the first job, as for any run


@slow
def test_each_job_has_its_own_place_on_a_volume_and_in_a_bucket(cloud, bucket):
    cloud(volumes=(Volume("data"),))
    bucket.write({"in/file": "input"})
    source = "import sys; open('result', 'w').write(open('in/file').read() + sys.argv[1])"
    options = (
        "--volume",
        "data",
        "--input",
        f"in={bucket.url}/in",
        "--output",
        f"{bucket.url}/out",
    )
    done = batch(source, "1,2,3", "--parallel", "2", *options)
    assert done.returncode == 0, done.stderr
    results = [bucket.read(f"out/{job['id']}/result") for job in done.report["jobs"]]
    assert results == [b"input1", b"input2", b"input3"]


@slow
def test_jobs_are_still_ended_when_the_store_has_lost_their_batch(cloud):
    cloud()
    process, batch_id = start_batch(SLEEPS, "1,2,3", "--parallel", "2", ready=2)
    kill_the_launcher(process, batch_id)
    time.sleep(0.2)
    with closing(sqlite3.connect(Path(os.environ["PODGUARD_HOME"], "runs.db"))) as database:
        database.executescript("DELETE FROM batch_records")
    assert podguard("cancel", "--all").returncode == 0
    assert len(list(Path("outputs").glob("*/partial"))) == 2
