"""--provider ssh against a real sshd, as a user who is not root."""

import json
import os
from pathlib import Path

import pytest

from podguard import providers
from podguard.model.offer import Endpoint
from podguard.model.store import Store
from podguard.providers.errors import OutageError
from podguard.providers.machines.link import link_to
from tests.support import ROOT, conformance, eventually, run, write
from tests.support.hosts import STRANGER, USER
from tests.support.indexes import Index
from tests.support.rentals import (
    blames,
    kill_the_launcher,
    last_checkpoint,
    podguard,
    podguard_json,
    results,
    run_job,
    start,
    start_job,
)

pytestmark = pytest.mark.slow

WHERE = """\
import os, socket
print(socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"))
open("result", "w").write("done")
"""
WAITS = """\
import os, time
print("ready")
while not os.path.exists(os.path.expanduser("~/go")): time.sleep(0.02)
open("result", "w").write("done"), print("finished")
"""


def one_line(done):
    (line,) = done.stderr.splitlines()
    assert done.returncode and not any(run.attempts for run in Store().all())
    return line


@pytest.mark.parametrize("check", conformance.CHECKS)
def test_conformance(network, check):
    network.add("alpha", torch=False, count=3)
    link_to.cache_clear()
    check(providers.connect(Endpoint("ssh", "alpha")), "")


def test_a_job_runs_on_a_host_that_cannot_see_the_project_and_leaves_nothing(network):
    host = network.add("alpha")
    before = host.files()
    sees = f"print(os.getuid(), os.listdir({str(ROOT)!r}), os.path.exists({os.getcwd()!r}))"
    job = f"{WHERE}import torch; print(int(torch.ones(3).cuda().sum())); {sees}"
    done = run_job(job, "--provider", "ssh", "--host", "alpha")
    assert done.stdout.splitlines()[:2] == ["alpha 0", "3"], done.stderr
    assert done.stdout.splitlines()[2].startswith(f"{USER} ")
    assert "'entrypoint'" not in done.stdout and done.stdout.endswith(" False\n")
    assert "through PyTorch 2.8.0+cu128" in done.stderr
    assert "If you rent alpha, it goes on billing" in done.stderr
    assert results() == {"result": b"done"}
    assert host.files() == before
    eventually(lambda: host.processes() == [])


def test_a_run_opens_no_port_and_is_closed_to_other_users(network):
    host = network.add("alpha", torch=False)
    ports = host.listening()
    process, run_id = start_job(WAITS, "--host", "alpha", "--env", "TOKEN=a-long-secret-value")
    connect = "import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])"
    door = host.runs / run_id / "door/agent"
    assert host.run("/usr/bin/python3", "-c", connect, door).returncode == 0
    assert (
        "PermissionError" in host.run("/usr/bin/python3", "-c", connect, door, user=STRANGER).stderr
    )
    assert "denied" in host.run("ls", host.runs / run_id, user=STRANGER).stderr
    assert host.listening() == ports
    assert "a-long-secret-value" not in "".join(host.processes())
    assert run("grep", "-rqs", "a-long-secret-value", host.runs).returncode
    (host.home / "go").touch()
    assert process.communicate()[0] == "finished\n"


@pytest.mark.parametrize("has_a_keeper", [True, False])
def test_deleting_ends_all_that_the_job_has_started_and_nothing_else(network, has_a_keeper):
    host = network.add("alpha", torch=False)
    write({"data/precious": "mine"}, host.home)
    host.run("sh", "-c", "sleep 601 >/dev/null 2>&1 &")
    job = """\
import os, subprocess, time
subprocess.run("(env -i setsid sleep 602 &); mkdir -p locked/in; chmod 500 locked", shell=True)
os.symlink(os.path.expanduser("~/data"), "data")
print("ready"), time.sleep(600)
"""
    process, run_id = start_job(job, "--host", "alpha")
    assert "sleep 602" in host.processes()
    if not has_a_keeper:
        keeper = json.loads((host.runs / run_id / "keeper.json").read_text())[1]
        assert host.run("kill", "-KILL", keeper).returncode == 0
    assert podguard("cancel", run_id, "--discard").returncode == 0
    process.communicate()
    eventually(lambda: host.processes() == ["sleep 601"])
    assert (host.home / "data/precious").read_text() == "mine"


def test_nothing_is_installed_into_the_machines_python(network, monkeypatch):
    with Index(network.folder / "wheels") as index:
        for name in ("listed", "by_setup"):
            index.add(name, files={f"{name}.py": ""})
        monkeypatch.setenv("PIP_INDEX_URL", index.url)
        host = network.add("alpha", env={"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": index.folder})
        before = host.files()
        write({"requirements.txt": "listed\n", "job.py": "import listed, by_setup, torch"})
        options = ("--host", "alpha", "--after-setup", "pip install by_setup")
        done = podguard("run", *options, "--", "torchrun", "--standalone", "job.py")
    assert done.returncode == 0, done.stderr
    after = {path: each for path, each in host.files().items() if ".cache" not in path.parts}
    assert after == before


def test_a_kept_pod_is_cleared_without_touching_the_home_folder(network):
    host = network.add("alpha", torch=False)
    job = "import os\nfor path in ('made', os.path.expanduser('~/made')): open(path, 'w')"
    assert run_job(job, "--host", "alpha", "--keep", "5m", "--cache", "~/made").returncode == 0
    host.run("touch", host.home / "the-users")
    done = run_job("import os; print(os.listdir())", "--host", "alpha")
    assert (done.stdout, "has kept" in done.stderr) == ("['job.py']\n", True)
    assert (host.home / "made").exists() and (host.home / "the-users").exists()
    assert results() == {"made": b""}


def test_a_job_outlives_a_dropped_connection(network):
    host = network.add("alpha", torch=False)
    process, _ = start_job(WAITS, "--host", "alpha")
    with host.out_of_reach():
        (host.home / "go").touch()
        eventually(lambda: list(host.runs.glob("*/volume/.podguard/run/finished.json")))
    assert (process.communicate()[0], process.returncode) == ("finished\n", 0)
    assert results() == {"result": b"done"}


def test_without_a_launcher_the_limit_holds_the_gpu_comes_free_and_the_results_wait(network):
    host = network.add("alpha", torch=False)
    job = "import time; open('partial', 'w').write('x'); print('ready'); time.sleep(600)"
    process, run_id = start_job(job, "--host", "alpha", "--timeout", "6s", "--linger", "1s")
    kill_the_launcher(process, run_id)
    eventually(lambda: host.processes() == [])
    assert [o["stock"] for o in podguard_json("gpus", "--host", "alpha")["offers"]] == ["free"]
    assert podguard("attach", run_id).returncode == 86
    assert results() == {"partial": b"x"}


def test_a_pod_that_holds_nothing_removes_itself(network):
    host = network.add("alpha", torch=False)
    run_job("", "--host", "alpha", "--keep", "8s")
    with host.out_of_reach():
        assert host.pods()
        eventually(lambda: host.pods() == host.processes() == [])


def test_a_job_resumes_after_its_machine_has_lost_power(network):
    host = network.add("alpha", torch=False)
    job = """\
import os, time
if os.path.exists("state"):
    raise SystemExit(print("resumed in", open("state").read() == os.getcwd()))
with open("state", "w") as file: file.write(os.getcwd())
time.sleep(8), print("ready"), time.sleep(600)
"""
    process, _ = start_job(job, "--host", "alpha", "--checkpoint-dir", "state")
    host.lose_power()
    output, errors = process.communicate()
    assert (output, process.returncode) == ("resumed in True\n", 0), errors


def test_a_batch_spreads_over_gpus_and_hosts(network):
    network.add("alpha", torch=False, count=2, home="lab")
    network.add("beta", torch=False, home="lab")
    waits = """
import glob, time
open(os.path.expanduser(f"~/here-{os.environ['N']}"), "w")
while len(glob.glob(os.path.expanduser("~/here-*"))) < 3: time.sleep(0.05)
open("result", "w").write(f"{socket.gethostname()}:{os.environ['CUDA_VISIBLE_DEVICES']}")
"""
    options = ("--each", "n=1,2,3,4,5", "--env", "N={n}", "--parallel", "4", "--timeout", "2m")
    done = run_job(WHERE + waits, "--host", "alpha,beta", *options)
    assert done.returncode == 0, done.stderr
    places = [path.read_text() for path in Path("outputs").glob("*/result")]
    assert (len(places), set(places)) == (5, {"alpha:0", "alpha:1", "beta:0"})


def test_a_gpu_is_locked_against_other_users_and_wait_waits_for_it(network):
    host = network.add("alpha", torch=False)
    first, _ = start_job(WAITS, "--host", "alpha")
    folder = network.folder / "the-strangers"
    folder.mkdir(), os.chown(folder, STRANGER, STRANGER)
    write({"second.py": WHERE})
    stranger = ("second.py", "--host", "stranger@alpha", "--volume", f":{folder}")
    refused = podguard("run", *stranger)
    assert "Every suitable GPU is in use; --wait waits for one." in refused.stderr
    second = start(*stranger, "--wait", "5m")
    eventually(lambda: any(each.waiting_since for each in Store().unfinished()))
    (host.home / "go").touch()
    assert (first.communicate()[0], second.communicate()[0]) == ("finished\n", "alpha 0\n")


def test_a_gpu_on_which_somebody_else_works_is_not_offered(network):
    network.add("alpha", torch=False, fault="memory-cached")
    network.add("beta", torch=False)
    assert run_job(WHERE, "--host", "alpha,beta").stdout == "beta 0\n"


def test_a_job_moves_from_a_faulty_gpu_to_another_host(network):
    network.add("alpha", torch=False, fault="wrong-results")
    network.add("beta", torch=False)
    done = run_job(WHERE, "--host", "alpha", "--host", "beta")
    assert (done.stdout, blames(done)) == ("beta 0\n", ["host", None])
    assert "alpha:0  rejected (host)" in done.stderr


def test_a_host_whose_own_torch_cannot_run_on_its_gpu_is_passed_over(network):
    network.add("alpha", sm=120, name="NVIDIA GeForce RTX 5090")
    network.add("beta")
    write({"job.py": "import torch"})
    plan = podguard_json("run", "job.py", "--host", "alpha,beta", "--dry-run")
    assert [offer["gpu"] for offer in plan["offers"]] == ["NVIDIA A40"]


def test_a_pod_is_rented_only_when_no_gpu_is_free(network, cloud, monkeypatch):
    simulator, host = cloud(), network.add("alpha", torch=False, sm=75, name="Tesla T4", vram_gb=8)
    monkeypatch.setenv("PODGUARD_HOST", "alpha")
    both = ("--provider", "ssh,runpod", "--prefer", "speed")
    monkeypatch.delenv("PODGUARD_IMAGE")
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:9")  # so the default image is not read
    first, _ = start_job(WAITS, *both)
    assert simulator.world.pods == {}
    second = run_job("print('elsewhere')", *both)
    assert (second.stdout, len(simulator.world.pods)) == ("elsewhere\n", 1), second.stderr
    (host.home / "go").touch()
    assert first.communicate()[0] == "finished\n"


def test_dev_and_ssh_work_through_a_jump_host(network):
    network.add("gateway", torch=False, count=0)
    host = network.add("alpha", torch=False, count=2)
    network.configure(f"Host inner\n  HostName {host.address}\n  ProxyJump gateway\n")
    write({"job.py": WHERE})
    opened = podguard("dev", "--host", "inner", "--detach")
    assert opened.returncode == 0, opened.stderr
    done = podguard("ssh", "--", "python", "job.py")
    assert done.stdout == "alpha 0\n", done.stderr
    podguard("cancel")
    assert results() == {"result": b"done"}


def test_names_and_paths_stay_text_whatever_the_login_prints(network):
    host = network.add("alpha", torch=False)
    key = (network.folder / "identity.pub").read_text()
    noisy = 'command="echo Welcome; printf 100%%; echo oops >&2; eval $SSH_ORIGINAL_COMMAND"'
    (network.folder / "identity.pub").write_text(f"{noisy} {key}")
    folder = host.home / "it's $(touch ~/ran) `x` %j; \u00e9"
    write({"job.py": "import os, sys; print(os.getcwd(), sys.argv[1])"})
    done = podguard("run", "job.py", "--host", "alpha", "--volume", f":{folder}", "--", "$(id); '")
    assert done.stdout.startswith(f"{folder}/.podguard-runs/"), done.stderr
    assert done.stdout.endswith(" $(id); '\n")
    assert not (host.home / "ran").exists()


@pytest.mark.parametrize("name", ["-oProxyCommand=touch ran", "a b", "$(touch${IFS}ran)", "a;b"])
def test_a_host_name_is_never_run(network, name):
    network.configure("Host *\n  ProxyCommand false\n")
    line = one_line(run_job(WHERE, f"--host={name}"))
    assert (name in line, os.path.exists("ran")) == (True, False)


def test_an_unknown_host_gets_one_line_and_nothing_is_rented(network, cloud):
    simulator = cloud()
    network.add("gateway", torch=False)
    said = "ssh: Could not resolve hostname nowhere: Name or service not known"
    network.configure(f"Host nowhere\n  ProxyCommand sh -c 'echo {said} >&2'\n")  # no look-up
    line = one_line(run_job(WHERE, "--provider", "ssh,runpod", "--host", "nowhere"))
    assert ("there is no host nowhere" in line, simulator.world.pods) == (True, {})


def test_a_host_that_wants_a_password_gets_one_line(network):
    network.add("alpha", torch=False)
    (network.folder / "identity.pub").write_text("")
    assert "alpha wants a password; add your key" in one_line(run_job(WHERE, "--host", "alpha"))


@pytest.mark.parametrize("words", ["has changed", "is unknown"])
def test_a_host_key_that_is_not_the_known_one_gets_one_line(network, words):
    network.add("alpha", torch=False)
    other = (network.folder / "identity.pub").read_text()
    (network.folder / "known").write_text(f"alpha {other}" if words == "has changed" else "")
    assert f"the host key of alpha {words}" in one_line(run_job(WHERE, "--host", "alpha"))


@pytest.mark.parametrize(
    ("host", "options", "words"),
    [
        ({"python": False}, (), "alpha cannot be used: it has no Python 3.8 or later"),
        ({"count": 0}, (), "alpha has no GPU that can be used"),
        ({}, ("--gpu-count", "2"), "alpha has no 2 GPUs alike: NVIDIA A40"),
        ({}, ("--image", "python:3.12"), "its Docker, which --image needs, cannot be used"),
        ({}, ("--volume", ":/usr"), "/usr/.podguard-runs cannot be used: Permission denied"),
        ({}, ("--python", "/no/python"), "'/no/python' is not a Python 3 that can be run"),
        ({}, ("--nodes", "2"), "--nodes needs --provider slurm"),
    ],
)
def test_a_machine_that_lacks_something_gets_one_line(network, host, options, words):
    network.add("alpha", torch=False, **host)
    assert words in one_line(run_job(WHERE, "--host", "alpha", *options))


def test_a_host_that_is_down_is_left_out(network):
    down, _ = network.add("alpha", torch=False), network.add("beta", torch=False)
    with down.out_of_reach():
        done = run_job(WHERE, "--host", "alpha,beta")
    assert (done.stdout, "Going on without alpha for now" in done.stderr) == ("beta 0\n", True)


def test_a_slip_in_the_python_rents_nothing(network, cloud, monkeypatch):
    simulator, _ = cloud(), network.add("alpha", torch=False)
    monkeypatch.delenv("PODGUARD_IMAGE")
    done = run_job(WHERE, "--provider", "ssh,runpod", "--host", "alpha", "--python", "~/typo")
    assert ("not a Python 3" in one_line(done), simulator.world.pods) == (True, {})


def test_a_run_on_a_host_that_is_gone_for_good_is_discarded_and_resumed_on_another(network):
    gone, _ = network.add("alpha", torch=False), network.add("beta", torch=False)
    job = """\
import os, socket, time
if os.path.exists("state"):
    raise SystemExit(print("resumed on", socket.gethostname()))
with open("state", "w") as file: file.write("saved")
print("ready"), time.sleep(600)
"""
    process, run_id = start_job(job, "--host", "alpha", "--checkpoint-dir", "state")
    eventually(lambda: last_checkpoint(Store().find(run_id)))
    with gone.out_of_reach():
        assert podguard("cancel", "--discard").returncode == 0
        assert "is given up, and may remain" in process.communicate()[1]
        assert podguard("run", "--resume", run_id, "--host", "beta").stdout == "resumed on beta\n"
    del network.hosts["alpha"]


def test_a_name_that_now_leads_to_another_machine_of_one_home_spares_the_run(network):
    first, _ = (network.add(name, torch=False, home="lab") for name in ("alpha", "beta"))
    process, run_id = start_job(WAITS, "--host", "alpha")
    link_to.cache_clear()
    with pytest.raises(OutageError, match="the run is on alpha"):
        providers.connect(Endpoint("ssh", "beta")).delete(Store().find(run_id).leases[0].name)
    (first.home / "go").touch()
    assert process.communicate()[0] == "finished\n"
