"""--keep: a pod that waits for the project's next run."""

import json
import os
import signal
import time
from pathlib import Path

import pytest

from podguard.model.store import Store
from podguard.providers.sim.scenario import Fault, GpuSpec, ImageSpec, Volume
from tests.support import eventually, parts, results_in, write
from tests.support.plans import dry_run, quote_for
from tests.support.rentals import (
    A40,
    RTX_4090,
    SLEEPS,
    only_pod,
    podguard,
    podguard_json,
    run_job,
    start,
    supervisor_of,
    wait_for,
)

slow = pytest.mark.slow
KEEP = ("--keep", "10m")
LISTS = """\
import json, pathlib
files = (p for p in pathlib.Path().rglob("*") if p.is_file() and p.suffix not in (".py", ".pyc"))
print(json.dumps({str(path): path.read_text() for path in files}))
"""


def results_of(done):
    folder = Path("outputs", done.report["id"])
    return {name: path.read_text() for name, path in results_in(folder).items()}


def kept(source="", *options):
    done = run_job(source, *KEEP, *options)
    assert done.report["kept_until"], done.stderr
    return done.report["id"]


@pytest.mark.parametrize("provider", ["runpod", pytest.param("vast", marks=slow)])
def test_a_mended_job_runs_on_the_same_pod_which_then_is_deleted(cloud, provider):
    simulator = cloud(provider=provider)
    setup = ("--setup", "echo once >> ~/setups")
    first = run_job("open('a', 'w').write('1'); print('old'); exit(3)", *KEEP, *setup)
    assert (first.returncode, only_pod(simulator).state) == (3, "running"), first.stderr
    assert f"`podguard cancel {first.report['id']}` deletes it" in first.stderr
    source = "import os; open('b', 'w').write(open(os.path.expanduser('~/setups')).read())"
    second = run_job(source, *setup)
    assert (second.returncode, second.stdout) == (0, ""), second.stderr
    assert (results_of(first), results_of(second)) == ({"a": "1"}, {"b": "once\n"})
    assert second.report["attempts"][0]["kept_by"] == first.report["id"]
    assert "Its setup still holds" in second.stderr
    assert (only_pod(simulator).state, podguard_json("ps")["runs"]) == ("deleted", [])


@slow
def test_only_changes_travel_deleted_files_go_and_caches_stay(cloud):
    cloud()
    write({"same": "1", "edited": "1", "gone/file": "1", "spoilt": "1", "swap": "1"})
    write({"large": os.urandom(500_000).hex(), "pkg/__init__.py": ""})
    os.mkdir("data")
    first = "import pkg; open('spoilt', 'w').write('x'); open('data/fetched', 'w').write('1')"
    kept(first)
    for name in ("gone/file", "swap", "pkg/__init__.py"):
        os.unlink(name)
    os.rmdir("gone"), os.rmdir("pkg")
    write({"edited": "2", "swap/new": "2"})
    second = run_job(f"{LISTS}\nassert not pathlib.Path('pkg').exists()", *KEEP, "--cache", "data")
    found = json.loads(second.stdout)
    assert len(found.pop("large")) == 10**6
    expected = {"same": "1", "edited": "2", "spoilt": "1", "swap/new": "2", "data/fetched": "1"}
    assert (second.returncode, found, results_of(second)) == (0, expected, {}), second.stderr
    third = run_job(LISTS)
    assert json.loads(third.stdout).keys() == {*expected, "large"} - {"data/fetched"}
    assert all(
        " B)." in done.stderr.partition("Uploaded the changes")[2][:12] for done in (second, third)
    )


@slow
@pytest.mark.parametrize("volume", [[], ["--volume", "vol"]])
def test_the_last_jobs_results_are_out_of_the_way(cloud, volume):
    simulator = cloud(volumes=(Volume("vol"),))
    source = """if 1:
        import os, sys
        os.mkfifo("pipe"), os.mkdir("empty")
        os.makedirs("out/deep"), open("out/deep/log.csv", "a").write(sys.argv[1])
        print(os.path.exists("gpt2/weights"), os.path.exists("copied in"))
        os.makedirs("gpt2/.cache/huggingface", exist_ok=True), open("gpt2/weights", "a")"""
    run_id = kept(source, *volume, "--", "first")
    write({"../copied in": ""})
    podguard("cp", "../copied in", f"{run_id}:")
    second = run_job(source, *KEEP, *volume, "--", "second")
    assert (second.stdout, results_of(second)) == (
        "False False\n",
        {"out/deep/log.csv": "second", "gpt2/weights": ""},
    )
    assert "Cleared what the last job had left: out/deep/log.csv (5 B)" in second.stderr
    logs = sorted(path.read_text() for path in only_pod(simulator).workspace.rglob("log.csv"))
    assert logs == ["first"] * bool(volume) + ["second"]
    podguard("cancel", "--all")


@slow
def test_a_mended_setup_finds_the_project_as_it_was_uploaded(cloud):
    cloud()
    write({"notes": "1"})
    setup = "mkdir clone && touch clone/.git && printf 2 >> notes && "
    kept("", "--setup", f"{setup} tpyo")
    assert json.loads(run_job(LISTS, "--setup", f"{setup} true").stdout)["notes"] == "12"


@slow
def test_setup_runs_again_if_the_job_has_altered_what_it_made(cloud):
    cloud()
    source, setup = "print(open('made').read()); open('made', 'w')", ("--setup", "printf 1 > made")
    kept(source, *setup)
    assert run_job(source, *setup).stdout == "1\n"


@slow
def test_a_checkpoint_outside_the_jobs_folder_is_not_carried_over_either(cloud, tmp_path):
    cloud()
    write({"state/was there": ""}, tmp_path / "disk")
    folder = tmp_path / "disk/state"
    source = f"import os; os.chdir({str(folder)!r}); print(os.listdir())"
    source += "; os.mkdir('9'); open('9/a', 'w')"
    kept(source, "--checkpoint-dir", folder)
    assert run_job(source, "--checkpoint-dir", folder).stdout == "['was there']\n"


@slow
def test_a_run_starts_without_the_last_ones_checkpoint_and_collects_only_its_own(cloud):
    cloud()
    source = """if 1:
        import os, sys
        print(os.path.exists("state/step"))
        for folder, name in ("state", "step"), ("out", sys.argv[1]):
            os.makedirs(folder, exist_ok=True), open(f"{folder}/{name}", "w")"""
    options = ("--checkpoint-dir", "state", "--collect", "out", "--")
    kept(source, *options, "one")
    second = run_job(source, *options, "two")
    assert (second.stdout, set(results_of(second))) == ("False\n", {"state/step", "out/two"})


@slow
@pytest.mark.heavy
def test_setup_and_the_gate_run_again_only_for_what_they_depend_on(cloud, index):
    simulator = cloud(images=(ImageSpec(torch="2.4.1+cu124"),))
    index.folders.insert(0, parts.part("setup-wheels"))
    index.add("a"), index.add("b")

    def repeated(source, *options):
        done = run_job(source, "--json", *options)
        assert done.returncode == 0, done.stderr
        return (
            "Setup has to run" in done.stderr,
            "kernel checks" in done.stderr,
            done.report["installed"],
        )

    write({"requirements.txt": "a"})
    kept("import a, torch")
    assert repeated("import a, torch; print(2)", *KEEP) == (False, False, {"a": "1.0"})
    assert repeated("import a, torch; torch.bfloat16", *KEEP) == (False, True, {"a": "1.0"})
    installs = "import a, torch, os; os.system('pip install -q b')"
    repeated(installs, *KEEP)
    assert repeated(installs, *KEEP)[:2] == (True, True)
    write({"requirements.txt": "b"})
    gone = "import b, torch, importlib.util; assert not importlib.util.find_spec('a')"
    assert repeated(gone) == (True, True, {"b": "1.0"})
    assert len(simulator.world.pods) == 1


@pytest.mark.parametrize(
    ("options", "change", "setup", "gate"),
    [
        (["--setup", "bash setup.sh"], {"job.py": "x = 1"}, True, True),
        (["--setup", "bash setup.sh"], {}, False, False),
        (["--setup", "wget https://example.org/a.tar"], {"job.py": "x = 1"}, False, False),
        (["--setup", "cat $(echo sizes).yaml"], {"sizes.yaml": "n: 2"}, True, True),
        (["--setup", "cat setup.sh"], {"setup.sh": "python prepare.py"}, False, False),
        (["--setup", "bash setup.sh"], {"setup.sh": "true"}, True, True),
        (["--setup", "bash setup.sh"], {"sizes.py": "n = 2"}, True, True),
        (["--setup", "make"], {"kernel.cu": "new"}, True, True),
        (["--setup", "make"], {"job.py": "n = 2"}, True, True),
        (["--setup", "make"], {"sizes.py": "n = 2"}, True, True),
        (["--setup", "python -m prepare"], {"sizes.py": "n = 2"}, True, True),
        (["--setup", "python prepare.py"], {"sizes.yaml": "n: 2"}, True, True),
        (["--setup", "python setup.py install"], {"lib/lib.py": "x = 1"}, True, True),
        (["--setup", "cat *.yaml"], {"sizes.yaml": "n: 2"}, True, True),
        (["--setup", "cat link"], {"sizes.yaml": "n: 2"}, True, True),
        (["--setup", "cat 'my notes'"], {"my notes": "new"}, True, True),
        (["--setup", "pip install -e lib"], {"lib/lib.py": "x = 1"}, False, False),
        (["--setup", "pip install ./lib"], {"lib/lib.py": "x = 1"}, True, True),
        (["--setup", "pip install ./lib"], {"job.py": "x = 1"}, False, False),
        (["--setup", "pip install ."], {"sizes.py": "n = 2"}, True, True),
        (["--setup", "cp -r . /app"], {"sizes.py": "n = 2"}, True, True),
        (["--setup", "make", "--env-file", "vars"], {"vars": "RATE=2"}, True, True),
        (["--env-file", "vars"], {"vars": "RATE=2"}, False, False),
        (["--setup", "echo $RATE", "--env-file", "vars"], {"vars": "RATE=2"}, True, True),
        (["--env-file", "vars"], {"vars": "CUDA_VISIBLE_DEVICES=1"}, True, True),
        (["--smoke", "python job.py"], {"sizes.py": "n = 2"}, False, True),
        ([], {"job.py": "import jax"}, False, True),
    ],
)
def test_what_setup_and_the_gate_depend_on(cloud, options, change, setup, gate):
    def fingerprints():
        quote = quote_for(["job.py", "--force", *KEEP, *options], Store())
        return quote.plan.task.fingerprints

    cloud()
    write({"job.py": "", "setup.sh": "python prepare.py", "sizes.yaml": ""})
    write({"prepare.py": "import sizes; open('sizes.yaml')", "Makefile": "all:\n\tsh setup.sh"})
    write({"sizes.py": "", "lib/lib.py": "", "lib/setup.py": "", "vars": "RATE=1"})
    os.symlink("sizes.yaml", "link")
    before = fingerprints()
    write(change)
    after = fingerprints()
    assert (before.setup != after.setup, before.gate != after.gate) == (setup, gate)


@slow
def test_a_pod_that_does_not_fit_is_left_with_the_reason(cloud, monkeypatch):
    cloud(volumes=(Volume("vol"),))
    run_id = kept()
    reasons = {
        ("--gpu", "4090"): "--gpu names another GPU",
        ("--gpu-count", "2"): "another number of GPUs",
        ("--min-vram", "80"): "too little VRAM",
        ("--max-price", "0.1"): "more than --max-price",
        ("--min-ram", "200"): "too little RAM",
        ("--disk", "200"): "its disk has only 50 GB",
        ("--volume", "vol"): "another --volume",
        ("--image", os.environ["PODGUARD_IMAGE"] + "2"): "another image",
    }
    for options, reason in reasons.items():
        quote = dry_run("job.py", *options)
        assert (quote.takes_pod_of, reason in " ".join(quote.warnings)) == (None, True), quote.text
    quote = dry_run("job.py", "--gpu", "a40,4090")
    assert (quote.takes_pod_of, f"The one that run {run_id} has kept" in quote.text) == (
        run_id,
        True,
    )
    write({"../other/job.py": ""})
    assert dry_run("../other/job.py").takes_pod_of is None
    monkeypatch.setattr("podguard_entrypoint.archive.build", lambda: b"a later agent")
    assert "another version of podguard" in dry_run("job.py").text
    assert podguard("cancel", run_id).returncode == 0


@slow
def test_the_last_card_in_stock_can_be_taken_but_never_by_a_schedule(cloud):
    simulator = cloud()
    run_id = kept()
    podguard("schedule", "add", "nightly", "--cron", "@daily", "--", "job.py", *KEEP)
    assert podguard_json("schedule", "run", "nightly")["kept_until"] is None
    assert [pod.state for pod in simulator.world.pods.values()] == ["running", "deleted"]
    simulator.world.faults = [Fault("no-capacity", times=99)]
    assert run_job("").report["attempts"][0]["kept_by"] == run_id


@slow
@pytest.mark.parametrize("launcher_is_gone", [False, True])
def test_the_pod_goes_at_the_deadline_and_its_wait_is_the_keepers_cost(cloud, launcher_is_gone):
    simulator = cloud()
    done = run_job("", "--keep", "20s")
    if launcher_is_gone:
        os.kill(supervisor_of(done.report["id"]), signal.SIGKILL)
    assert "succeeded; kept, idle for" in podguard("ps").stdout
    pod = only_pod(simulator)
    eventually(lambda: pod.state == "deleted")
    if launcher_is_gone:
        time.sleep(10)  # which must not be billed
        assert (pod.ended_by, podguard_json("sweep")["actions"][0]["action"]) == ("pod", "deleted")
    eventually(lambda: not podguard_json("ps")["runs"])
    (report,) = podguard_json("ps", "--all")["runs"]
    (attempt,) = report["attempts"]
    assert (report["state"], attempt["idle_seconds"] >= 20) == ("ended", True)
    assert attempt["billed_seconds"] == pytest.approx(pod.deleted - pod.created, abs=6)
    assert [path.name for path in Store().find(report["id"]).folder.glob("project*")] == []


@slow
def test_the_budget_bounds_the_wait_and_at_most_includes_it(cloud):
    simulator = cloud(gpus=(GpuSpec(A40, 0.9),))
    write({"job.py": ""})
    more = dry_run("job.py", "--keep", "2h").worst_case_usd - dry_run("job.py").worst_case_usd
    assert more == pytest.approx(1.8)
    kept("", "--budget", "0.01")
    pod = only_pod(simulator)
    eventually(lambda: pod.state == "deleted")
    assert 0.008 < pod.charge < 0.0115


@slow
def test_of_two_runs_at_once_only_one_gets_the_pod(cloud):
    simulator = cloud()
    kept()
    write({"job.py": f"import os; print(os.environ['RUNPOD_POD_ID'])\n{wait_for('../go')}"})
    both = [start("job.py") for _ in range(2)]
    pods = {process.stdout.readline().strip() for process in both}
    write({"../go": ""})
    assert [(process.communicate(), process.returncode)[1] for process in both] == [0, 0]
    assert pods == simulator.world.pods.keys()
    assert len(pods) == 2


@slow
@pytest.mark.parametrize("fault", ["pod-lost", "pod-stopped", "restart-wiped"])
def test_whatever_befalls_a_kept_pod_the_next_run_gets_the_whole_project(cloud, fault):
    simulator = cloud()
    write({"same": "1", "edited": "1", "gone": "1"})
    setup = ("--setup", "echo set up > ~/mark", "--max-attempts", "1")
    kept("", *setup)
    write({"edited": "2"})
    os.unlink("gone")
    kept("", *setup)
    with simulator.world.lock:
        simulator.world.strike(fault, only_pod(simulator))
    done = run_job(f"{LISTS}pathlib.Path('~/mark').expanduser().read_text()", *setup)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {"same": "1", "edited": "2"}
    assert len(simulator.world.pods) == (1 if fault == "restart-wiped" else 2)


@slow
def test_the_last_jobs_finish_is_not_taken_for_that_of_a_job_that_is_outbid(cloud):
    faults = (Fault("outbid", when="ready"), Fault("start-refused", times=99))
    cloud(provider="vast", faults=faults)
    kept("", "--spot")
    done = run_job(
        f"import os\nif os.environ['PODGUARD_ATTEMPT'] == '1': exec({SLEEPS!r})", "--spot"
    )
    assert [each["reason"] for each in done.report["attempts"]] == ["outbid", "finished"]


@slow
def test_on_a_network_volume_a_job_goes_on_in_the_folder_of_the_pod_that_it_took(cloud):
    cloud(volumes=(Volume("vol"),), faults=(Fault("pod-lost", when="ready"),))
    options = ("--volume", "vol", "--restartable")
    kept("", *options)
    done = run_job(f"import os\nif not os.path.exists('partial'): exec({SLEEPS!r})", *options)
    assert [each["reason"] for each in done.report["attempts"]] == ["lost", "finished"]


@slow
@pytest.mark.parametrize(
    ("number", "state"), [(signal.SIGINT, "running"), (signal.SIGTERM, "deleted")]
)
def test_ctrl_c_keeps_the_pod_and_any_other_cancellation_does_not(cloud, number, state):
    simulator = cloud()
    write({"job.py": SLEEPS})
    process = start("job.py", *KEEP)
    assert process.stdout.readline() == "ready\n"
    process.send_signal(number)
    process.communicate()
    assert (process.returncode, only_pod(simulator).state) == (128 + number, state)
    assert podguard("cancel", "--all").returncode == 0


@slow
def test_a_failed_setup_keeps_the_pod_and_exec_there_has_the_jobs_variables(cloud):
    simulator = cloud(gpus=(GpuSpec(RTX_4090, 0.5),))
    run_id = kept("", "--setup", "exit 1", "--env", "TOKEN=hush-hush")
    assert podguard("exec", run_id, "--", "sh", "-c", "echo $TOKEN").stdout == "hush-hush\n"
    stored = [p.read_bytes() for p in Path(os.environ["PODGUARD_HOME"]).glob("runs.db*")]
    assert not any(b"hush-hush" in content for content in stored)
    assert podguard_json("sweep")["actions"][0]["action"] == "spared"
    done = run_job("import os; print(os.environ.get('TOKEN'))", "--setup", "true")
    assert (done.stdout, len(simulator.world.pods)) == ("None\n", 1)


@slow
def test_a_secret_that_was_included_once_does_not_go_along_unasked(cloud):
    cloud()
    write({"deploy": "-----BEGIN PRIVATE KEY-----\n" + "A" * 40})
    kept("open('deploy')", "--include", "deploy")
    assert json.loads(run_job(LISTS).stdout) == {}
