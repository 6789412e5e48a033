"""`podguard dev`: a pod to work in, changes from home, and how it ends."""

import json
import os
import signal
import time
from pathlib import Path

import pytest

from podguard.model.store import Store
from podguard.providers.sim.scenario import GpuSpec, HostSpec
from tests.support import eventually, git, parts, write
from tests.support.rentals import (
    A40,
    PODGUARD,
    count_traffic,
    only_pod,
    podguard,
    podguard_json,
    results,
    start,
    strike,
    supervisor_of,
)
from tests.support.terminals import Terminal

pytestmark = pytest.mark.slow

TRAIN = """\
import os, time
rate = 0.1
if os.environ.get("DEBUG"):
    breakpoint()
print("ready", flush=True)
while not os.path.exists(os.environ["GO"]):
    time.sleep(0.05)
open("model.pt", "wb").write(os.urandom(30_000_000))
"""
EVALUATE = "import hashlib; print(hashlib.sha256(open('model.pt', 'rb').read()).hexdigest())"


@pytest.fixture(autouse=True)
def sshd():
    parts.program("sshd")


def dev(*options):
    done = podguard("dev", "--detach", *options)
    assert done.returncode == 0, done.stderr
    return done


def there(line):
    return podguard("exec", "--", "sh", "-c", line).stdout


def ended(run_id):
    return eventually(lambda: (run := Store().find(run_id)).state == "ended" and run, 90)


def test_a_week(cloud, monkeypatch):
    simulator, go = cloud(), Path("../go").absolute()
    write({"train.py": TRAIN, "eval.py": EVALUATE, "notes.txt": "first\n", "data.py": "size = 1\n"})
    write({"podguard.toml": f'env = {{GO = "{go}"}}\n[jobs.train]\nscript = "train.py"\n'})
    git("init", "-q"), git("add", "."), git("commit", "-qm", "Start")

    with Terminal(*PODGUARD, "dev", "--idle-timeout", "12s") as terminal:
        dev_id = terminal.expect(r"vscode://vscode-remote/ssh-remote\+(?:\w+@)?(\w+)\.podguard/")[1]
        terminal.ask("true")
        terminal.type("DEBUG=1 python train.py\n")
        terminal.expect(r"\(Pdb\)")
        terminal.type("p rate * 7\n")
        terminal.expect(r"0\.7")
        terminal.type("q\n")
        terminal.expect("BdbQuit")
        terminal.ask("echo from the pod >> notes.txt")
        write({"data.py": "size = 2\n", "notes.txt": "from home\n"})
        assert "left as the pod has it: notes.txt." in dev().stderr
        assert terminal.ask("cat data.py notes.txt") == "size = 2\nfirst\nfrom the pod"
        terminal.type("exit\n")
        assert terminal.finish() == 0
    assert ended(dev_id).conclusion.outcome == "idle"
    assert results() == {"notes.txt": b"first\nfrom the pod\n"}
    assert Path("notes.txt").read_text() == "from home\n"
    assert simulator.world.living == []

    train_id = podguard("run", "train", "--timeout", "12s", "--detach").stdout.strip()
    began = time.monotonic()
    assert podguard("extend", "--timeout", "1h", "--keep", "10m").returncode == 0
    time.sleep(max(began + 13 - time.monotonic(), 0))
    go.touch()
    assert podguard("attach", "train").returncode == 0

    received = count_traffic(simulator)
    done = podguard("run", "eval.py", "--from", "train")
    monkeypatch.chdir(f"outputs/{train_id}")
    assert done.stdout == os.popen(f'{PODGUARD[0]} -c "{EVALUATE}"').read()
    assert len(simulator.world.pods) == 2
    assert sum(received) < 300_000
    provenance = json.loads(Path(".podguard/report.json").read_text())["provenance"]
    assert provenance["git"]["uncommitted"] == ["data.py", "notes.txt"]
    assert provenance["options"]["timeout"] == 3600


def test_changes_at_home_arrive_and_are_no_results(cloud):
    cloud()
    write({"edited": "1", "deleted": "1", "was-a-file": "1", "was-a-folder/a": "1", "tool": "1"})
    dev()
    os.unlink("deleted"), os.unlink("was-a-file"), os.unlink("was-a-folder/a")
    os.rmdir("was-a-folder"), os.chmod("tool", 0o755), os.symlink("edited", "link")
    write({"edited": "2", "new/b": "2", "was-a-file/c": "2", "was-a-folder": "2"})
    assert "Sent 6 changed files" in dev().stderr
    assert there(
        "ls -I outputs; cat link new/b was-a-file/c was-a-folder; test -x tool && echo x"
    ).split() == [*("edited", "link", "new", "tool", "was-a-file", "was-a-folder", "2222x")]
    assert "Sent 0 changed files" in dev().stderr
    podguard("cancel")
    assert results() == {}


@pytest.mark.parametrize(
    ("in_the_pod", "at_home", "kept"),
    [
        ("printf pod > a", lambda: write({"a": "home"}), "a"),
        ("printf pod > a", lambda: os.unlink("a"), "a"),
        ("printf pod > new", lambda: write({"new": "home"}), "new"),
        ("printf pod > new", lambda: write({"new/b": "home"}), "new"),
        ("mkdir new; printf pod > new/b", lambda: write({"new": "home"}), "new/b"),
        ("printf pod > f/c", lambda: (os.unlink("f/b"), os.rmdir("f"), write({"f": ""})), "f/c"),
        ("mkdir g; printf pod > g/b; rm -r f; ln -s g f", lambda: write({"f/b": "home"}), "g/b"),
    ],
)
def test_what_was_changed_in_the_pod_is_never_overwritten(cloud, in_the_pod, at_home, kept):
    cloud()
    write({"a": "first", "f/b": "first"})
    dev()
    there(in_the_pod)
    at_home()
    assert "Changed on both sides" in dev().stderr
    assert there(f"cat {kept}") == "pod"
    podguard("cancel")
    assert results()[kept] == b"pod"


def test_a_conflict_is_over_once_both_sides_are_the_same(cloud):
    cloud()
    write({"a": "first"})
    dev()
    there("printf pod > a")
    write({"a": "home"})
    dev()
    podguard("cp", "a", ":a")
    assert "both sides" not in dev().stderr
    write({"a": "later"})
    dev()
    assert there("cat a") == "later"
    podguard("cancel")


def test_the_next_pod_has_the_changes_of_both_sides(cloud):
    simulator = cloud()
    write({"a": "first", "b": "first"})
    run_id = dev("--restartable").stdout.strip()
    write({"a": "home"})
    dev()
    there("printf pod > b")
    eventually(lambda: results().get("b"))
    strike(simulator, "pod-lost")
    eventually(lambda: len(Store().find(run_id).attempts) == 2, 120)
    dev()
    assert there("cat a b") == "homepod"
    podguard("cancel")


def test_work_that_outlives_its_session_keeps_the_pod_and_a_process_at_rest_does_not(cloud):
    cloud()
    run_id = dev("--idle-timeout", "6s").stdout.strip()
    work = "for n in $(seq 30); do echo $n > count; sleep 0.5; done; exec sleep 600"
    podguard("ssh", "--", f"cd; {parts.program('tmux')} -S s new -d -c \"$OLDPWD\" '{work}'")
    assert ended(run_id).conclusion.outcome == "idle"
    assert results() == {"count": b"30\n"}


def test_an_open_session_keeps_the_pod_and_is_warned_before_the_timeout(cloud):
    cloud()
    with Terminal(*PODGUARD, "dev", "--idle-timeout", "8s", "--timeout", "30s") as terminal:
        terminal.ask("echo mine > work")
        terminal.expect(r"--timeout ends this pod in \d+s.*podguard extend")
        assert terminal.finish() == 86
    assert "Collected 1 file" in terminal.shown
    assert results() == {"work": b"mine\n"}


def test_an_open_session_is_warned_before_the_budget_is_spent(cloud):
    cloud(gpus=(GpuSpec(A40, 3.6),))
    with Terminal(*PODGUARD, "dev", "--gpu", "A40", "--budget", "0.03") as terminal:
        terminal.expect("--budget ends this pod in")
        assert terminal.finish() == 86
    assert "over-budget" in terminal.shown


def test_a_program_in_tmux_gets_its_time_to_save_at_the_end(cloud):
    cloud()
    saves = "def save(*_): time.sleep(1); open('saved', 'w'); sys.exit()"
    rest = "signal.signal(15, save); open('began', 'w')\nwhile True: pass"
    write({"job.py": f"import signal, sys, time\n{saves}\n{rest}"})
    dev()
    podguard("ssh", "--", f'cd; {parts.program("tmux")} -S s new -d -c "$OLDPWD" python job.py')
    eventually(lambda: "began" in results())
    podguard("cancel")
    assert "saved" in results()


@pytest.mark.parametrize("way", [["ssh", "--"], ["exec", "--", "sh", "-c"]], ids=["ssh", "exec"])
def test_so_does_one_without_variables_or_a_parent(cloud, way):
    cloud()
    write({"work": "trap 'touch saved; exit' TERM; for n in $(seq 600); do sleep 0.1; done"})
    dev()
    podguard(*way, "setsid env -i /bin/sh work >/dev/null 2>&1 </dev/null & sleep 1")
    podguard("cancel")
    assert "saved" in results()


def test_without_a_launcher_the_pod_stops_with_the_work_and_the_next_dev_fetches_it(cloud):
    simulator = cloud()
    run_id = dev("--idle-timeout", "5s", "--linger", "1s").stdout.strip()
    os.kill(supervisor_of(run_id), signal.SIGKILL)
    there("echo mine > work; echo mine > ~/elsewhere")
    eventually(lambda: only_pod(simulator).state == "stopped")
    assert dev().stdout.strip() != run_id
    assert results() == {"work": b"mine\n", "_elsewhere/home/elsewhere": b"mine\n"}
    podguard("cancel")


def test_a_bad_card_is_replaced_before_the_shell_opens(cloud):
    cloud(gpus=(GpuSpec(A40, 0.4, hosts=(HostSpec(fault="wrong-results"), HostSpec())),))
    report = podguard_json("dev")
    assert [attempt["blame"] for attempt in report["attempts"]] == ["host", None]
    podguard("cancel")


def test_a_jobs_settings_do_not_narrow_or_multiply_a_dev_pod(cloud):
    cloud()
    write({"podguard.toml": 'collect = "out"\nidle-timeout = "1s"\neach = "seed=1,2"\n'})
    assert "for 30m" in dev().stderr
    there("mkdir out; echo > out/a; echo > edit")
    podguard("cancel")
    assert results().keys() == {"out/a", "edit"}


@pytest.mark.parametrize(
    ("options", "advice"),
    [(["--gpu", "4090"], "cancel"), (["--env", "A=2"], "cancel"), (["--timeout", "2h"], "extend")],
)
def test_an_option_that_the_open_pod_lacks_is_refused(cloud, options, advice):
    simulator = cloud()
    dev("--env", "A=1", "--gpu", "A40")
    dev("--env", "A=1", "--gpu", "A40")
    done = podguard("dev", *options)
    assert (done.returncode, done.stderr.count("\n"), len(simulator.world.pods)) == (2, 1, 1)
    assert f"has another {options[0]}; `podguard {advice}" in done.stderr
    podguard("cancel")


def test_a_kept_dev_pod_is_as_new_for_the_next_run(cloud):
    simulator = cloud()
    write({"a": "first", "job.py": "import os; print(sorted(os.listdir()), open('a').read())"})
    run_id = dev("--keep", "10m", "--idle-timeout", "8s").stdout.strip()
    there("echo pod > a; echo > junk")
    write({"b": "", "a": "home"})
    dev()
    ended(run_id)
    os.unlink("b")
    assert podguard("run", "job.py").stdout == "['a', 'job.py'] home\n"
    assert len(simulator.world.pods) == 1


def test_two_at_once_and_one_from_a_folder_below_share_the_pod(cloud):
    simulator = cloud()
    write({"below/a": ""})
    both = [start("--detach", command="dev") for _ in range(2)]
    ids = {each.communicate()[0] for each in both}
    write({"top": "new"})
    os.chdir("below")
    assert ids == {dev().stdout}
    assert (there("cat top"), len(simulator.world.pods)) == ("new", 1)
    assert "Its results are in" in podguard("cancel").stdout


def test_an_editors_server_alone_does_not_keep_the_pod(cloud):
    cloud()
    run_id = dev("--idle-timeout", "8s").stdout.strip()
    server = "~/.vscode-server/node -c 'while :; do echo > ~/.vscode-server/log; done'"
    there("mkdir ~/.vscode-server; cp /bin/sh ~/.vscode-server/node")
    podguard("ssh", "--", f"setsid {server} >/dev/null 2>&1 </dev/null &")
    assert ended(run_id).conclusion.outcome == "idle"
