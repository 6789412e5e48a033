"""Nothing that a job wrote is destroyed in silence."""

import json
from pathlib import Path

import pytest

from podguard.model.store import Store
from podguard.pods import start_command
from podguard.providers.sim.scenario import Volume
from tests.support import eventually, write
from tests.support.agents import changed_agent
from tests.support.disks import small_disk
from tests.support.rentals import (
    kill_the_launcher,
    only_pod,
    podguard,
    podguard_json,
    results,
    run_job,
    said,
    start,
    start_job,
    supervise_here,
    wait_for,
)

pytestmark = pytest.mark.slow


def run_shell(script, *options):
    """`until_home NAME` in the script waits until that file has been copied."""
    home = Path("outputs").absolute()
    waits = f"until_home() {{ until [ -e {home}/*/$1 ]; do sleep 0.05; done; }}; "
    done = podguard("run", "--report", "../report.json", *options, "--", "sh", "-c", waits + script)
    done.report = json.loads(Path("../report.json").read_text())
    return done


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("mkdir ../store; ln -s ../store ck; echo w > ck/model.pt", {"ck/model.pt": b"w\n"}),
        (
            "mkdir -p .cache/blobs; echo w > .cache/blobs/ab12; ln -s .cache/blobs/ab12 model.pt",
            {"model.pt": b"w\n", ".cache/blobs/ab12": b"w\n"},
        ),
        (
            "mkdir ../out ~/out; echo a > ../out/model.pt; echo b > ~/out/model.pt",
            {"_elsewhere/parent/out/model.pt": b"a\n", "_elsewhere/home/out/model.pt": b"b\n"},
        ),
        (
            "mkdir out; echo w > out/model.pt; until_home out/model.pt; mv out ../final",
            {"_elsewhere/parent/final/model.pt": b"w\n"},
        ),
        (
            "mkdir epoch1; echo 1 > epoch1/model.pt; ln -s epoch1 best; until_home best/model.pt;"
            "rm best; mkdir best; echo 2 > best/model.pt",
            {"epoch1/model.pt": b"1\n", "best/model.pt": b"2\n"},
        ),
        (
            "mkdir out; echo w > out/ppo.zip; until_home out/ppo.zip; mv out ../final",
            {"_elsewhere/parent/final/ppo.zip": b"w\n"},
        ),
        (
            "mkdir -p ../out ~/.cache/torch; echo w > ~/.cache/torch/ab12;"
            "ln -s ~/.cache/torch/ab12 ../out/model.pt",
            {"_elsewhere/parent/out/model.pt": b"w\n"},
        ),
        (
            "mkdir -p work/lib; echo p > work/lib/a.py; touch work/pyvenv.cfg; echo w > work/m.pt",
            {"work/m.pt": b"w\n", "work/pyvenv.cfg": b""},
        ),
        ("echo 1 > a; until_home a; rm a; mkdir a; echo 2 > a/b", {"a/b": b"2\n"}),
    ],
)
def test_what_is_at_home_is_what_the_pod_held(cloud, script, expected):
    cloud()
    done = run_shell(script)
    assert (done.returncode, results(), done.report["left_behind"]) == (0, expected, [])


def test_what_is_not_copied_is_named_with_its_size(cloud):
    cloud()
    done = run_shell("echo w > a.pt; echo abc > b; echo a,b,c > ~/table.csv", "--collect", "a.pt")
    assert done.report["left_behind"] == [
        {"path": "~/table.csv", "bytes": 6},
        {"path": "b", "bytes": 4},
    ]
    assert "~/table.csv (6 B), b (4 B)" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("project", [{}, {"results/.gitkeep": ""}])
def test_an_empty_folder_in_collect_is_like_a_pattern_that_matches_nothing(cloud, project):
    cloud()
    write(project)
    done = run_shell("mkdir -p results result; echo w > result/model.pt", "--collect", "results")
    assert results() == {"result/model.pt": b"w\n", **dict.fromkeys(project, b"")}
    assert "results matched nothing" in done.stderr


def test_the_user_is_told_of_a_process_that_was_still_running(cloud):
    cloud()
    done = run_shell("nohup sleep 600 >log 2>&1 &")
    assert "still running" in done.stderr.splitlines()[-1]
    assert "sleep 600" in done.report["warnings"][0]


@pytest.mark.parametrize("word", ["$HF_TOKEN", "hf_0123456789"])
def test_the_command_of_such_a_process_shows_no_secret(cloud, word):
    cloud()
    line = f"nohup sh -c 'sleep 600; :' {word} >log 2>&1 &"
    done = run_shell(line, "--env", "HF_TOKEN=hf_0123456789")
    assert "<secret HF_TOKEN>" in done.report["warnings"][0]
    assert "hf_0123456789" not in f"{done.report}{done.stderr}"


@pytest.mark.parametrize("hiding", ["", "env -i"])
def test_a_helper_that_keeps_appending_does_not_hold_the_results_up(cloud, hiding):
    cloud()
    helper = "i=0; while [ $((i += 1)) -lt 3000000 ] && echo line >> log; do :; done"
    done = run_shell(
        f"setsid {hiding} /bin/sh -c '{helper}' >&- 2>&- & sleep 0.3; echo w > model; exit 3"
    )
    assert (done.returncode, results()["model"], results()["log"][:5]) == (3, b"w\n", b"line\n")
    assert "still running" in done.report["warnings"][0]


@pytest.mark.parametrize("failing", [["job.py"], ["job.py", "--setup", "exit 3"]])
def test_what_exec_writes_on_a_kept_pod_comes_home(cloud, failing):
    cloud()
    write({"job.py": "exit(3)"})
    with start(*failing, "--keep-on-failure", "5m") as process:
        (run,) = eventually(
            lambda: [r for r in podguard_json("ps")["runs"] if r["state"] == "kept"]
        )
        assert podguard("exec", run["id"], "--", "sh", "-c", "echo w > rescued").returncode == 0
        assert podguard("cancel", run["id"]).returncode == 0
        process.communicate()
    assert results() == {"rescued": b"w\n"}


def test_what_a_command_from_before_the_jobs_end_writes_later_comes_home(cloud):
    cloud()
    process, run_id = start_job(
        f"print('ready')\n{wait_for('../go')}exit(3)", "--keep-on-failure", "5m"
    )
    kept = Path("../kept").absolute()
    script = f"echo begun; until [ -e {kept} ]; do sleep 0.05; done; echo w > rescued"
    with start(run_id, "--", "sh", "-c", script, command="exec") as command:
        command.stdout.readline()
        Path("../go").touch()
        eventually(lambda: podguard_json("ps")["runs"][0]["state"] == "kept")
        kept.touch()
    podguard("cancel", run_id), process.communicate()
    assert results() == {"rescued": b"w\n"}


def test_a_model_under_home_survives_the_stop_of_an_unwatched_pod(cloud):
    simulator = cloud()
    source = (
        f"print('ready')\n{wait_for('../go')}open(os.path.expanduser('~/m.pt'), 'w').write('w')"
    )
    process, run_id = start_job(source, "--linger", "1s")
    kill_the_launcher(process, run_id)
    Path("../go").touch()
    eventually(lambda: only_pod(simulator).state == "stopped")
    assert not (only_pod(simulator).root / "disk").exists()
    assert podguard("attach", run_id).returncode == 0
    assert results() == {"_elsewhere/home/m.pt": b"w"}


def test_if_results_elsewhere_are_too_large_the_pod_is_stopped_and_attach_fetches_them(
    cloud, monkeypatch
):
    simulator = cloud()
    small_limit = changed_agent("protocol/messages.py", "5 * 10**9", "10")
    monkeypatch.setattr(start_command.archive, "build", small_limit)
    conclusion = supervise_here(
        "import os; open(os.path.expanduser('~/m.pt'), 'w').write('w' * 11)"
    )
    assert (conclusion.exit_code, only_pod(simulator).state, results()) == (85, "stopped", {})
    assert "~/m.pt (11 B)" in said()
    assert podguard("attach", "id").returncode == 0
    assert results() == {"_elsewhere/home/m.pt": b"w" * 11}


@pytest.mark.parametrize(
    ("start_of_job", "words"),
    [
        ("os.mkdir('ck'); db = open('ck/study.db', 'w')", "study.db is open for writing"),
        ("pass", "ck still is empty or does not exist"),
    ],
)
def test_a_checkpoint_that_cannot_be_copied_is_reported_while_the_job_runs(
    cloud, monkeypatch, start_of_job, words
):
    cloud()
    add_notice = Store.add_notice

    def end_the_job_once_warned(store, run_id, notice):
        add_notice(store, run_id, notice)
        if words in notice.text:
            Path("../go").touch()

    monkeypatch.setattr(Store, "add_notice", end_the_job_once_warned)
    source = f"import os\n{start_of_job}\n{wait_for('../go')}"
    options = ("--checkpoint-dir", "ck", "--timeout", "60s")
    assert supervise_here(source, *options, checkpoint=1).outcome == "succeeded"
    assert "the job starts over" in said()


def test_the_plan_says_that_an_ignored_checkpoint_stays_at_home(cloud):
    cloud()
    write({".gitignore": "ck/", "ck/model.pt": "w"})
    options = ("--checkpoint-dir", "ck", "--dry-run")
    assert "add --include ck" in run_job("", *options).stdout
    assert "Warning" not in run_job("", *options, "--include", "ck").stdout


def test_a_job_that_rotates_its_checkpoints_takes_about_as_much_at_home(cloud):
    cloud()
    home = Path("outputs").absolute()
    script = (
        "for n in $(seq 8); do head -c 100000 /dev/urandom > $n.pt; rm -f $((n - 2)).pt;"
        f"until_home $n.pt; ls {home}/*/*.pt | wc -l; done"
    )
    done = run_shell(script)
    assert max(map(int, done.stdout.split())) <= 4
    assert set(results()) == {"7.pt", "8.pt"}


def test_when_the_pods_disk_fills_up_the_traceback_arrives_with_the_cause(cloud):
    simulator = cloud(volumes=(Volume("vol"),))
    source = "print('x' * 9000)\nwith open('big', 'wb') as file:\n  while 1: file.write(bytes(999))"
    with small_disk(simulator.world.root / "volume-vol", 4):
        done = run_job(f"try: exec({source!r})\nfinally: print('y' * 9000)", "--volume", "vol")
    assert (done.returncode, len(simulator.world.pods)) == (1, 1)
    assert "No space left on device" in done.stderr
    assert "y" * 9000 in done.stdout
    assert done.report["warnings"] == ["The pod's disk was full."]
