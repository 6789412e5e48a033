"""Jobs whose files once went wrong: what comes home, what a used pod holds, what a move keeps."""

import json
import os
import signal
import threading
from pathlib import Path

import pytest

from podguard.model.store import Store
from podguard.pods import start_command
from podguard.providers.sim.scenario import ImageSpec, Volume
from tests.support import eventually, results_in, write
from tests.support.agents import changed_agent
from tests.support.disks import memory_stick
from tests.support.rentals import (
    SLEEPS,
    last_checkpoint,
    only_pod,
    podguard,
    podguard_json,
    results,
    start,
    strike,
    supervise_here,
    supervisor_of,
    wait_for,
)

pytestmark = pytest.mark.slow
KEEP, CHECKPOINT = ("--keep", "10m"), ("--checkpoint-dir", "ck")
IS_FIRST = '[ "$PODGUARD_ATTEMPT" = 1 ]'


def with_helpers(script):
    """`until_home NAME` in the script waits until that file has been copied."""
    home = Path("outputs").absolute()
    waiting = f"until [ -e {home}/$PODGUARD_RUN_ID/$1 ]; do sleep 0.05; done"
    return f"until_home() {{ {waiting}; }}; {script}"


def shell(script, *options):
    done = podguard("run", *options, "--", "sh", "-c", with_helpers(script))
    assert done.returncode == 0, done.stderr
    return done


def results_of(run=None):
    folder = (run or Store().all()[-1]).results_folder
    return {name: path.read_text() for name, path in results_in(folder).items()}


def moved(simulator, script, *options, fault="pod-lost", when=lambda _: True):
    """Run a script whose first pod is lost once it has printed NOW. Return all that follows."""
    process = start(*options, "--", "sh", "-c", with_helpers(script))
    assert process.stdout.readline() == "NOW\n", process.communicate()
    eventually(lambda: when(Store().all()[-1]))
    strike(simulator, fault)
    only_pod(simulator).start_at = float("inf")
    process.printed, process.errors = process.communicate()
    return process


# What comes home


@pytest.mark.parametrize(
    ("folder", "at_home"),
    [
        ("../out", "_elsewhere/parent/out"),
        ("../../../out", "_elsewhere/volume/out"),
        ("~/out", "_elsewhere/home/out"),
        ("$TMPDIR/ray", "_elsewhere/tmp/ray"),
        (".cache/run1", ".cache/run1"),
        ("~/.cache/mine", "_elsewhere/home/.cache/mine"),
        (".podguard-partial", ".podguard-partial"),
    ],
)
def test_all_that_was_written_comes_home_whatever_it_is_called(cloud, folder, at_home):
    cloud()
    names = ["preds.csv", "a.npy", "a.parquet", "a.png", "a.zip", "a.ply", "9/default/d/0a1b"]
    shell(f"mkdir -p {folder}/9/default/d; cd {folder}; echo | tee {' '.join(names)}")
    assert set(results()) == {f"{at_home}/{name}" for name in names}


def test_a_commit_in_a_clone_comes_home(cloud):
    cloud()
    author = "-c user.name=a -c user.email=a@example.org"
    shell(f"git init -q ../clone; cd ../clone; git {author} commit -q --allow-empty -m tuned")
    (clone,) = Path("outputs").glob("*/_elsewhere/parent/clone")
    assert os.popen(f"git -C {clone} log --format=%s").read() == "tuned\n"


def test_what_a_tool_keeps_in_its_cache_stays_and_is_in_the_report(cloud):
    cloud()
    script = "mkdir -p $XDG_CACHE_HOME/tool $HF_HOME; echo 1 > $XDG_CACHE_HOME/tool/a"
    script += "; echo 1 > $HF_HOME/token"
    shell(script, "--report", "../report.json")
    caches = json.loads(Path("../report.json").read_text())["caches"]
    assert (results(), [cache["bytes"] for cache in caches]) == ({}, [2, 2])


def test_a_large_model_elsewhere_stops_the_pod_although_a_small_one_came_home(
    cloud, monkeypatch, webhook
):
    simulator = cloud()
    small_limit = changed_agent("protocol/messages.py", "5 * 10**9", "1000")
    monkeypatch.setattr(start_command.archive, "build", small_limit)
    source = "import os; os.mkdir('../merged')"
    source += "\nopen('../merged/model.safetensors', 'w').write('w' * 1001)"
    source += f"\nopen('adapter.safetensors', 'w').write('a' * 999)\n{wait_for('../go')}"
    threading.Thread(target=lambda: eventually(lambda: webhook[1]) and write({"../go": ""})).start()
    conclusion = supervise_here(source, "--notify", webhook[0])
    assert (conclusion.exit_code, only_pod(simulator).state) == (85, "stopped")
    assert webhook[1][0]["alert"] == "results-too-large"
    assert "attach id`" in conclusion.message and "cancel --discard id`" in conclusion.message
    assert podguard("attach", "id").returncode == 0
    assert set(results()) == {"adapter.safetensors", "_elsewhere/parent/merged/model.safetensors"}


def test_a_result_that_is_moved_into_a_cache_stays_at_home(cloud):
    cloud()
    hub = "~/.cache/torch/hub"
    shell(f"echo w > model.pt; until_home model.pt; mkdir -p {hub}; mv model.pt {hub}; sleep 2")
    assert results() == {"model.pt": b"w\n"}


@pytest.mark.heavy
def test_a_forgotten_worker_that_keeps_the_gpu_busy_is_waited_for(cloud, monkeypatch):
    cloud(images=(ImageSpec(torch="2.4.1+cu124"),))
    impatient = changed_agent(
        "agent/post_mortem.py", "_TIME_OFF_THE_GPU = 120", "_TIME_OFF_THE_GPU = 20"
    )
    monkeypatch.setattr(start_command.archive, "build", impatient)
    worker = """if 1:
        import time, torch
        ends = time.time() + 25
        while time.time() < ends:
            torch.ones(9, device="cuda").sum(), time.sleep(0.1)
        open("model", "w").write("trained")"""
    write({"worker.py": worker})
    assert supervise_here("import os; os.system('python worker.py &')").exit_code == 0
    assert (results(), Store().find("id").warnings) == ({"model": b"trained"}, [])


def test_but_only_within_the_limits(cloud):
    cloud()
    done = podguard("run", "--timeout", "6s", "--", "sh", "-c", "while :; do :; done &")
    assert done.returncode == 86, done.stderr


@pytest.mark.heavy
def test_a_link_to_a_folder_and_names_that_collide_reach_a_bucket(cloud, bucket):
    cloud()
    script = "mkdir step-9; echo 9 > step-9/w; ln -s step-9 best; echo 1 > 'a\\b'; echo 2 > a%5Cb"
    done = shell(script, "--output", bucket.url)
    found = bucket.objects(Store().all()[-1].id)
    assert found == {"step-9/w": b"9\n", "best/w": b"9\n", "a%5Cb": b"2\n", "a%5Cb~2": b"1\n"}
    assert "is 'a%5Cb~2'" in done.stderr


@pytest.mark.heavy
def test_a_disk_that_ignores_case_loses_nothing_and_a_changed_name_is_said(cloud):
    cloud()
    script = (
        "echo b > Best.pt; until_home Best.pt; mv Best.pt best.pt; echo W > W.npy; echo w > w.npy"
    )
    with memory_stick(os.path.abspath("outputs")):
        write({".podguardignore": "outputs.image"})
        done = shell(script)
        assert results() == {"best.pt": b"b\n", "W.npy": b"W\n", "w~2.npy": b"w\n"}
    assert "'w.npy' is 'w~2.npy'" in done.stderr


# Used pods


@pytest.mark.parametrize("place", ["../ck", ".cache", "~/out"])
def test_each_job_of_a_batch_has_its_own_files(cloud, place):
    simulator = cloud()
    script = (
        f"[ -f {place}/w ] || {{ mkdir {place}; echo {{lr}} > {place}/w; }}; cp {place}/w final"
    )
    shell(f"{script}; echo {{lr}} >> {place}/log; cat {place}/log >> final", "--each", "lr=1,2,3")
    assert [results_of(run)["final"] for run in Store().all()] == ["1\n1\n", "2\n2\n", "3\n3\n"]
    assert len(simulator.world.pods) == 1


@pytest.mark.parametrize(("options", "found"), [((), "new\n"), (("--cache", "data"), "old\n")])
def test_what_the_last_job_fetched_stays_only_if_it_is_declared_a_cache(cloud, options, found):
    cloud()
    script = "[ -d data ] || {{ mkdir data; echo {} > data/set; }}; cat data/set"
    shell(script.format("old"), *KEEP, *options)
    assert shell(script.format("new"), *options).stdout == found


def test_a_secret_of_the_command_is_masked_in_a_files_name_too(cloud):
    cloud()
    secret = "tok-0123456789"
    options = ("--env", f"MY_TOKEN={secret}")
    shell(f"echo > out-{secret}", *KEEP, *options)
    errors = shell(f"echo > out-{secret}", *options).stderr
    assert "had left: out-<secret MY_TOKEN>" in errors
    assert secret not in errors


def test_what_was_cleared_is_said_and_a_large_thing_names_the_option(cloud):
    cloud()
    shell("mkdir data; truncate -s 200M data/set; echo > result", *KEEP, "--collect", "result")
    errors = shell("true").stderr
    assert "Cleared what the last job had left: data/set (210 MB)" in errors
    assert "name it with --cache" in errors


@pytest.mark.parametrize("cache", ["data", "~/data"])
def test_on_a_network_volume_a_cache_outlasts_its_pod(cloud, cache):
    simulator = cloud(volumes=(Volume("v"),))
    script = f"[ -d {cache} ] || {{{{ mkdir {cache}; echo {{}} > {cache}/set; }}}}; cat {cache}/set"
    options = ("--volume", "v", "--cache", cache)
    shell(script.format("old"), *options)
    assert (shell(script.format("new"), *options).stdout, results()) == ("old\n", {})
    assert len(simulator.world.pods) == 2


@pytest.mark.parametrize("path", ["agent.zip", "clone/state"])
def test_the_second_run_starts_afresh(cloud, path):
    cloud()
    script = f"mkdir -p clone/.git; echo step >> {path}; cat {path}"
    shell(script, *KEEP)
    assert shell(script).stdout == "step\n"


def test_a_restored_checkpoint_is_gone_for_the_next_run(cloud):
    cloud()
    podguard(
        "run", *CHECKPOINT, "--", "sh", "-c", "cat ck/w || { mkdir ck; echo 1 > ck/w; false; }"
    )
    assert podguard("run", "--resume", Store().all()[-1].id, *KEEP).stdout == "1\n"
    assert shell("ls").stdout == ""


def test_a_setup_whose_inputs_cannot_be_told_runs_again_after_any_edit(cloud):
    cloud()
    prep = "import os; open('../made', 'x').write(open(os.path.join('conf', 'a' + '.txt')).read())"
    write({"prep.py": prep, "conf/a.txt": "old"})
    setup = ("--setup", "python prep.py", *KEEP)
    shell("true", *setup)
    assert "Its setup still holds" in shell("true", *setup).stderr
    write({"conf/a.txt": "new"})
    assert shell("cat ../made", *setup[:2]).stdout == "new"


def test_and_for_each_job_whose_variables_differ(cloud):
    cloud()
    write({"prep.py": "import os; print(*(v for k, v in os.environ.items() if k[:4] == 'APP_'))"})
    shell(
        "cp size final",
        "--each",
        "n=1,2",
        "--env",
        "APP_SIZE={n}",
        "--setup",
        "python prep.py > size",
    )
    assert [results_of(run) for run in Store().all()] == [{"final": "1\n"}, {"final": "2\n"}]


def test_a_package_that_the_last_job_installed_is_gone(cloud, index):
    cloud()
    index.add("a")
    shell("python -m ensurepip >&2; pip install -q a; python -c 'import a'", *KEEP)
    assert shell("python -c 'import a' || echo gone").stdout == "gone\n"


@pytest.mark.parametrize("then", ["cancel", "the deadline", "the next run", "nobody"])
def test_what_exec_and_cp_write_in_a_waiting_pod_comes_home(cloud, then):
    simulator = cloud()
    shell(
        "echo r > result",
        "--keep",
        "10m" if then in ("cancel", "the next run") else "30s",
        "--linger",
        "2s",
    )
    (run,) = Store().all()
    if then == "nobody":
        os.kill(supervisor_of(run.id), signal.SIGKILL)
    write({"../notes": "n\n"})
    assert podguard("exec", run.id, "--", "sh", "-c", "echo w > tuned.pt").returncode == 0
    assert podguard("cp", "../notes", f"{run.id}:~").returncode == 0
    if then == "the next run":
        assert shell("ls . ~").stdout.count("tuned.pt") == 0
    elif then == "cancel":
        assert podguard("cancel", run.id).returncode == 0
    elif then == "nobody":
        eventually(lambda: only_pod(simulator).state == "stopped")
        assert podguard("sweep").returncode == 0
    eventually(lambda: only_pod(simulator).state == "deleted" and not podguard_json("ps")["runs"])
    assert results_of(run) == {"result": "r\n", "tuned.pt": "w\n", "_elsewhere/home/notes": "n\n"}
    assert Store().find(run.id).conclusion.outcome == "succeeded"


@pytest.mark.heavy
def test_it_reaches_the_runs_bucket(cloud, bucket):
    cloud()
    shell("echo r > result", *KEEP, "--output", bucket.url)
    (run,) = Store().all()
    podguard("exec", run.id, "--", "sh", "-c", "echo w > tuned.pt")
    assert podguard("cancel", run.id).returncode == 0
    assert (bucket.results(run.id), results()) == ({"result": b"r\n", "tuned.pt": b"w\n"}, {})


def test_a_pod_in_which_exec_only_looked_still_deletes_itself(cloud):
    simulator = cloud()
    shell("echo r > result", "--keep", "20s", "--linger", "2s")
    os.kill(supervisor_of(run_id := Store().all()[-1].id), signal.SIGKILL)
    assert podguard("exec", run_id, "--", "ls").stdout == "result\n"
    eventually(lambda: only_pod(simulator).state == "deleted")


def test_an_open_session_holds_the_pod_past_its_deadline(cloud):
    simulator = cloud()
    shell("true", "--keep", "20s", "--linger", "20s")
    done = podguard("exec", Store().all()[-1].id, "--", "sh", "-c", "sleep 28; echo w > late")
    assert done.returncode == 0, done.stderr
    eventually(lambda: only_pod(simulator).state == "deleted")
    eventually(lambda: Store().all()[-1].state == "ended")  # which it is after its pod has gone
    assert results() == {"late": b"w\n"}


def test_but_only_within_the_budget(cloud):
    simulator = cloud()
    shell("true", "--keep", "20s", "--budget", "0.005")
    with start(Store().all()[-1].id, "--", "sleep", "600", command="exec") as session:
        eventually(lambda: only_pod(simulator).state == "deleted")
        session.kill()
    assert 0.004 < only_pod(simulator).charge < 0.0065


# Moves and --resume


def test_the_newest_checkpoint_by_time_is_the_last_one_saved(cloud):
    cloud()
    saves = "mkdir ck; for n in 8 9 10 11; do echo > ck/epoch_$n.pt; sleep 0.02; done"
    saves += "; chmod 700 ck/*11.pt"
    podguard(
        "run",
        *CHECKPOINT,
        "--",
        "sh",
        "-c",
        f"cd ck && stat -c '%n %a' $(ls -t | head -1) || {{ {saves}; false; }}",
    )
    assert podguard("run", "--resume", Store().all()[-1].id).stdout == "epoch_11.pt 700\n"


def test_an_appended_file_has_the_shards_of_every_pod(cloud):
    script = f"""mkdir -p ck; exec 3>> preds.jsonl
        for n in $(seq $(($(cat ck/position 2>&- || echo 0) + 1)) 5); do
            yes $n | head -c 10000000 >&3; echo $n > ck/position
            if [ $n = 3 ] && {IS_FIRST}; then echo NOW; sleep 600; fi
        done"""
    moved(
        cloud(),
        script,
        *CHECKPOINT,
        when=lambda run: last_checkpoint(run).get("ck/position") == b"3\n",
    )
    assert results().keys() == {"preds.jsonl", "ck/position"}
    assert results()["preds.jsonl"] == b"".join(b"%d\n" % n * 5_000_000 for n in range(1, 6))


def test_a_checkpoint_that_is_only_an_open_ledger_is_carried_over(cloud):
    script = f"""mkdir -p ck; exec 3>> ck/done.jsonl
        if {IS_FIRST}; then seq 1000 >&3; echo NOW; sleep 600; fi; wc -l < ck/done.jsonl"""
    done = moved(
        cloud(),
        script,
        *CHECKPOINT,
        when=lambda run: b"1000" in last_checkpoint(run).get("ck/done.jsonl", b""),
    )
    assert done.printed == "1000\n"


@pytest.mark.parametrize("options", [(), ("--checkpoint-dir", "out", "--max-attempts", "1")])
def test_a_model_beside_an_open_log_comes_home_with_or_without_the_option(cloud, options):
    script = "mkdir out; exec 3> out/train.txt; echo w > out/model.pt; echo 1 >&3"
    script += "; until_home out/model.pt; until_home out/train.txt"
    moved(cloud(), f"{script}; echo NOW; sleep 600", *options)
    assert results() == {"out/model.pt": b"w\n", "out/train.txt": b"1\n"}


def test_of_open_files_home_has_what_they_held_at_the_last_copy(cloud):
    script = "exec 3> preds.jsonl 4> out.txt 5<> results.db"
    script += "; head -c 20000000 /dev/zero >&3; echo 1 >&4; echo 2 >&5"
    expected = {"preds.jsonl": bytes(20_000_000), "out.txt": b"1\n", "results.db": b"2\n"}

    def is_copied(run):
        sizes = {path.name: path.stat().st_size for path in run.results_folder.glob("[a-z]*")}
        return sizes == {name: len(content) for name, content in expected.items()}

    moved(cloud(), f"{script}; echo NOW; sleep 600", when=is_copied)
    assert results() == expected


@pytest.mark.parametrize("volume", [(), ("--volume", "v")])
def test_a_save_with_a_pause_in_it_is_not_taken_by_half(cloud, volume):
    script = f"""{IS_FIRST} || exec cat ck/model.bin ck/optimizer.bin
        mkdir ck; echo 1 > ck/model.bin; sleep 4; echo 1 > ck/optimizer.bin
        until_home ck/optimizer.bin; sleep 2; echo 2 > ck/model.bin; sleep 2
        echo > later; until_home later; echo NOW; sleep 600"""
    assert moved(cloud(volumes=(Volume("v"),)), script, *CHECKPOINT, *volume).printed == "1\n1\n"


def test_what_an_outbid_job_saved_elsewhere_is_at_home_and_on_the_next_pod(cloud):
    script = f"""{IS_FIRST} || exec cat ../out/best.pt
        mkdir ../out; echo w > ../out/best.pt
        until_home _elsewhere/parent/out/best.pt; echo NOW; sleep 600"""
    assert moved(cloud(provider="vast"), script, "--spot", fault="outbid").printed == "w\n"
    assert results() == {"_elsewhere/parent/out/best.pt": b"w\n"}


TOLD_TO_RESUME = f"""if [ "$0" = --resume ]; then step=$(cat ckpt/last.pt); else step=0; fi
    mkdir -p ckpt; {IS_FIRST} && step=41; echo $((step + 1)) > ckpt/new; mv ckpt/new ckpt/last.pt
    if {IS_FIRST}; then echo NOW; sleep 600; fi"""


def is_saved(run):
    return "ckpt/last.pt" in last_checkpoint(run)


def test_with_resume_args_a_job_that_must_be_told_goes_on(cloud):
    options = ("--checkpoint-dir", "ckpt", "--resume-args", "--resume")
    done = moved(cloud(), TOLD_TO_RESUME, *options, when=is_saved)
    assert (results(), "without reading" in done.errors) == ({"ckpt/last.pt": b"43\n"}, False)


@pytest.mark.parametrize("volume", [(), ("--volume", "v")])
def test_without_them_the_copy_that_it_was_given_is_kept_and_the_option_named(cloud, volume):
    simulator = cloud(volumes=(Volume("v"),))
    done = moved(simulator, TOLD_TO_RESUME, "--checkpoint-dir", "ckpt", *volume, when=is_saved)
    assert results() == {"ckpt/last.pt": b"1\n", ".before-attempt-2/ckpt/last.pt": b"42\n"}
    assert "--resume-args" in done.errors.splitlines()[-1]


def test_a_log_that_is_opened_long_before_it_grows_is_not_set_aside(cloud):
    script = f"""mkdir -p ck; exec 3>> ck/log
        if {IS_FIRST}; then echo 1 >&3; echo NOW; sleep 600; fi
        echo > a; until_home a; echo 2 >&3"""
    moved(cloud(), script, *CHECKPOINT, when=lambda run: "ck/log" in last_checkpoint(run))
    assert results() == {"ck/log": b"1\n2\n", "a": b"\n"}


def test_a_resumed_job_has_its_folder_at_the_same_place_on_the_volume(cloud):
    cloud()
    script = 'mkdir -p ck; echo "${PWD#$(cd ../../..; pwd)}" >> ck/places; cat ck/places'
    shell(script, *CHECKPOINT)
    first, second = podguard("run", "--resume", Store().all()[-1].id).stdout.split()
    assert first == second


def test_a_first_save_that_a_kill_may_have_cut_short_is_not_resumed_from(cloud):
    simulator = cloud()
    script = f"""{IS_FIRST} || exec ls
        mkdir ck; echo > log; kill -STOP $PPID; echo half > ck/w
        touch {Path.cwd()}/../go; sleep 600"""
    process = start(*CHECKPOINT, "--", "sh", "-c", script)
    eventually(Path("../go").exists)
    strike(simulator, "restart")
    assert (process.communicate()[0], results()["log"]) == ("log\n", b"\n")
    assert results()[".before-attempt-2/ck/w"] == b"half\n"


def test_a_checkpoint_may_be_one_file(cloud):
    script = f"{IS_FIRST} || exec cat snapshot.pt; echo 7 > snapshot.pt; echo NOW; sleep 600"
    done = moved(cloud(), script, "--checkpoint-dir", "snapshot.pt", when=last_checkpoint)
    assert (done.printed, results()) == ("7\n", {"snapshot.pt": b"7\n"})
    assert (
        podguard("run", "--resume", Store().all()[-1].id, "--", "cat", "snapshot.pt").stdout
        == "7\n"
    )


def test_a_file_of_the_project_that_was_edited_since_outranks_the_resumed_runs(cloud):
    cloud()
    write({"config": "old\n"})
    script = "[ -d ck ] && exec cat config ck/w; mkdir ck; echo 1 > ck/w; echo job > config; false"
    podguard("run", *CHECKPOINT, "--", "sh", "-c", script)
    write({"config": "edited\n"})
    assert podguard("run", "--resume", Store().all()[-1].id).stdout == "edited\n1\n"


def test_ctrl_c_in_attach_only_stops_watching(cloud):
    simulator = cloud()
    write({"job.py": SLEEPS})
    run_id = podguard("run", "job.py", "--detach").stdout.strip()
    watcher = start(run_id, command="attach")
    assert watcher.stdout.readline() == "ready\n"
    watcher.send_signal(signal.SIGINT)
    assert f"`podguard cancel {run_id}` ends it" in watcher.communicate()[1]
    assert (watcher.returncode, Store().cancellation(run_id)) == (130, None)
    assert (only_pod(simulator).state, podguard("cancel", run_id).returncode) == ("running", 0)
