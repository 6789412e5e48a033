"""A run outlives its terminal, and only its own launcher can come back to it."""

import subprocess
import time
from pathlib import Path

import pytest
import urllib3

from podguard.providers.sim.scenario import Fault
from podguard.providers.sim.world import ACCOUNT_KEY
from tests.support import eventually, run, write
from tests.support.rentals import (
    PODGUARD,
    SLEEPS,
    kill_the_launcher,
    only_pod,
    podguard,
    podguard_json,
    results,
    run_job,
    start_job,
    wait_for,
)

pytestmark = pytest.mark.slow


def test_a_lost_network_is_not_a_lost_pod(cloud):
    simulator = cloud()
    process, _ = start_job(f"print('ready')\n{wait_for('../go')}print('done')", "--restartable")
    simulator.offline = True
    time.sleep(3)
    Path("../go").touch()
    time.sleep(1)
    simulator.offline = False
    assert process.communicate()[0] == "done\n"
    assert process.returncode == 0
    assert len(simulator.world.pods) == 1


def test_results_that_cannot_be_saved_stay_on_a_stopped_pod(cloud):
    simulator = cloud()
    process, run_id = start_job(
        f"print('ready')\n{wait_for('../go')}open('result', 'w').write('x')"
    )
    write({f"outputs/{run_id}": "a file in the way"})
    Path("../go").touch()
    assert "podguard attach" in process.communicate()[1]
    assert only_pod(simulator).state == "stopped"
    assert [action["action"] for action in podguard_json("sweep")["actions"]] == ["spared"]
    Path("outputs", run_id).unlink()
    assert (podguard("attach", run_id).returncode, results()) == (0, {"result": b"x"})


def test_detach_ps_logs_exec_and_cancel(cloud):
    cloud()
    run_id = run_job(SLEEPS, "--detach", "--env", "SECRET=s").stdout.strip()
    eventually(lambda: podguard("logs", run_id[:4]).stdout == "ready\n")
    listed = [(run["id"], run["status"]) for run in podguard_json("ps")["runs"]]
    assert listed == [(run_id, "running")]
    assert [action["action"] for action in podguard_json("sweep")["actions"]] == ["spared"]
    done = podguard(
        "exec", "-i", run_id, "--", "sh", "-c", "ls; cat; echo $SECRET >&2; exit 4", input="in"
    )
    assert (done.returncode, done.stdout, done.stderr) == (4, "job.py\npartial\nin", "s\n")
    assert podguard("exec", "-t", run_id, "test", "-t", "1").returncode == 0
    refused = podguard("exec", run_id, "touch", ACCOUNT_KEY)
    assert refused.returncode == 2
    assert "account key" in refused.stderr
    assert podguard_json("cancel", run_id)["outcome"] == "cancelled"
    assert (podguard_json("ps")["runs"], results()) == ([], {"partial": b"x"})
    assert podguard("logs", "-f", run_id).stdout == "ready\n"
    assert podguard("exec", run_id, "true").returncode == 2


def test_detach_prints_the_id_alone_and_leaves_all_output_to_attach(cloud):
    cloud()
    done = podguard("run", "--detach", "--", "echo", "at once")
    (run_id,) = done.stdout.split()
    assert podguard("attach", run_id).stdout == "at once\n"


def test_logs_and_exec_end_with_their_reader(cloud):
    cloud()
    ticks = "while echo tick; do sleep 0.1; done"
    run_id = podguard("run", "--detach", "--", "sh", "-c", ticks).stdout.strip()
    for arguments in (("logs", "-f", run_id), ("exec", run_id, "sh", "-c", ticks)):
        assert run("sh", "-c", '"$@" | head -1', "sh", *PODGUARD, *arguments).stdout == "tick\n"
    assert podguard_json("cancel", run_id)["outcome"] == "cancelled"


def test_keep_on_failure_leaves_time_to_look(cloud):
    cloud()
    process, run_id = start_job("print('ready'); raise SystemExit(5)", "--keep-on-failure", "30m")
    eventually(lambda: podguard_json("ps")["runs"][0]["status"] == "kept for debugging")
    assert podguard("exec", run_id, "ls").stdout == "job.py\n"
    podguard("cancel", run_id)
    process.communicate()
    assert process.returncode == 5


def test_sweep_resumes_a_run_without_an_owner_and_spares_another_machines(cloud, tmp_path):
    simulator = cloud()
    process, run_id = start_job(f"print('ready')\n{wait_for('../go')}open('result', 'w')")
    kill_the_launcher(process, run_id)
    elsewhere = {"PODGUARD_HOME": str(tmp_path / "another-machine")}
    assert run(*PODGUARD, "run", "--", "true", env=elsewhere).returncode == 0
    assert podguard_json("sweep", env=elsewhere)["actions"] == []
    assert [action["action"] for action in podguard_json("sweep")["actions"]] == ["resumed"]
    Path("../go").touch()
    eventually(lambda: not (simulator.world.living or podguard_json("ps")["runs"]))
    assert results() == {"result": b""}


@pytest.mark.parametrize("stage", ["loader", "agent"])
def test_without_the_secret_the_port_gives_nothing_away(cloud, stage):
    simulator = cloud(faults=(Fault("proxy-404", times=10**6 * (stage == "loader")),))
    write({"job.py": SLEEPS})
    with subprocess.Popen([*PODGUARD, "run", "job.py"]) as process:
        pod = eventually(lambda: next((p for p in simulator.world.living if p.port_map), None))
        eventually(
            lambda: list(pod.workspace.glob("**/born" if stage == "loader" else "**/partial"))
        )
        time.sleep(0.3)
        url = f"http://127.0.0.1:{pod.port_map[8723]}"
        shown_by_provider = pod.request["env"]["PODGUARD_POD_SECRET"]
        for secret in ("", shown_by_provider, f"Bearer {shown_by_provider}"):
            for path in ("/v1/status", "/v1/dismiss", "/v1/agent", "/"):
                answer = urllib3.request(
                    "POST", url + path, headers={"Authorization": secret}, retries=False
                )
                assert (answer.status, answer.data) == (401, b"")
        assert pod.state == "running"
        process.terminate()
