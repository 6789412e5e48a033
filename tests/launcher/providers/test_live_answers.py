"""What people have seen RunPod and Vast.ai do, beyond their documentation."""

import os
from pathlib import Path

import pytest

from podguard import providers
from podguard.model.store import Store
from podguard.pods import start_command
from podguard.providers import boot_errors
from podguard.providers.provider import PodState
from podguard.providers.sim.scenario import Fault, GpuSpec, HostSpec, ImageSpec, Volume
from podguard.providers.vast import offers
from podguard.system.clock import Clock, Timeouts
from tests.support import eventually, write
from tests.support.agents import changed_agent
from tests.support.conformance import request_for
from tests.support.rentals import (
    A40,
    RTX_4090,
    SLEEPS,
    blames,
    kill_the_launcher,
    only_pod,
    podguard,
    podguard_json,
    results,
    run_job,
    start,
    start_job,
    supervise_here,
    wait_for,
)

pytestmark = pytest.mark.slow

BOTH = pytest.mark.parametrize("provider", ["runpod", "vast"])


@pytest.mark.parametrize(
    ("provider", "kind"),
    [
        *[("runpod", kind) for kind in ("no-capacity", "declined", "forbidden-gpu")],
        ("runpod", "unknown-gpu"),
        *[("vast", kind) for kind in ("no-capacity", "declined")],
    ],
)
def test_after_a_refused_create_the_next_offer_is_tried(cloud, provider, kind):
    simulator = cloud(provider=provider, faults=(Fault(kind),))
    done = run_job("print('ran')")
    assert (done.returncode, done.stdout) == (0, "ran\n"), done.stderr
    assert {400, 403, 422} & {call.status for call in simulator.world.calls}


@pytest.mark.parametrize(
    ("provider", "kind", "exit_code", "words"),
    [
        ("runpod", "declined", 84, "could not be deployed"),
        ("runpod", "forbidden-gpu", 87, "pods:write"),
        ("runpod", "no-capacity", 85, "--wait"),
        ("vast", "declined", 84, "cannot take the instance"),
        ("vast", "no-capacity", 85, "--wait"),
    ],
)
def test_only_when_every_offer_is_refused_is_the_request_to_blame(
    cloud, provider, kind, exit_code, words
):
    cloud(provider=provider, faults=(Fault(kind, times=99),))
    done = run_job("")
    assert done.returncode == exit_code, done.stderr
    assert words in done.report["message"]


def test_one_offer_out_of_stock_does_not_hide_that_the_key_was_refused(cloud):
    cloud(faults=(Fault("no-capacity"), Fault("forbidden-gpu", times=99)))
    assert "pods:write" in run_job("").report["message"]


def test_a_request_that_vast_declines_is_not_sent_to_its_whole_market(cloud):
    gpus = (GpuSpec(A40, 0.4, hosts=(HostSpec(),) * 20),)
    cloud(provider="vast", gpus=gpus, faults=(Fault("declined", times=99),))
    assert (run_job("").returncode, len(Store().all()[0].attempts)) == (84, 8)


def test_no_variable_of_ours_holds_white_space_which_vast_may_drop(cloud):
    simulator = cloud(provider="vast")
    assert run_job("import os; print(os.environ['A'])", "--env", "A=b c").stdout == "b c\n"
    values = only_pod(simulator).request["env"].values()
    assert [value for value in values if value.split() != [value]] == []


def test_an_exited_container_on_vast_is_dead_only_at_the_second_look(cloud):
    simulator = cloud(provider="vast")
    endpoint = providers.named("vast").locate(os.environ)
    provider = providers.connect(endpoint, Clock(), Timeouts().scaled(0.01))
    pod = provider.create(request_for(provider, "image"))
    eventually(lambda: provider.get(pod.id).state is PodState.RUNNING)
    with simulator.world.lock:
        only_pod(simulator).die()
    assert provider.get(pod.id).state is not PodState.DEAD
    eventually(lambda: provider.get(pod.id).state is PodState.DEAD)
    provider.delete(pod.id)


@BOTH
def test_a_dead_container_does_not_bill_until_the_timeout(cloud, provider):
    cloud(provider=provider, faults=(Fault("container-dies", when="ready"),))
    assert (supervise_here(SLEEPS).outcome, results()) == ("lost", {"partial": b"x"})


def test_a_dead_container_whose_stop_is_refused_is_not_taken_for_stopped(cloud):
    refusals = (Fault("stop-refused", times=2), Fault("start-refused", times=9999))
    simulator = cloud(provider="vast", faults=(Fault("container-dies", when="ready"), *refusals))
    assert supervise_here(SLEEPS, start_again=0).outcome == "uncollected"
    assert only_pod(simulator).state == "stopped"
    podguard("cancel", "--discard", "id")


def test_a_named_card_is_found_behind_cheaper_ones_of_its_architecture(cloud):
    many = GpuSpec("NVIDIA RTX A6000", 0.3, hosts=(HostSpec(),) * offers._ROWS)
    cloud(provider="vast", gpus=(many, GpuSpec(A40, 0.4)))
    listed = podguard_json("gpus", "--gpu", "a40")["offers"]
    assert [offer["gpu"] for offer in listed] == ["A40", "A40"]


def test_secure_on_vast_means_a_data_centre_and_not_only_verified(cloud):
    simulator = cloud(
        provider="vast", gpus=(GpuSpec(A40, 0.4, cloud="community"), GpuSpec(RTX_4090, 0.9))
    )
    assert {offer["gpu"] for offer in podguard_json("gpus")["offers"]} == {"RTX 4090"}
    assert simulator.world.calls[-1].body["datacenter"] == {"eq": True}
    assert len(podguard_json("gpus", "--cloud", "community")["offers"]) == 4


@pytest.mark.parametrize(("provider", "exit_code"), [("vast", 0), ("runpod", 2)])
def test_vasts_automatic_tag_is_left_to_vast(cloud, provider, exit_code):
    simulator, image = cloud(provider=provider), "vastai/pytorch:@vastai-automatic-tag"
    done = run_job("", "--image", image)
    assert done.returncode == exit_code, done.stderr
    assert [pod.image_name for pod in simulator.world.pods.values()] == [image] * (not exit_code)


def test_what_the_job_downloads_on_vast_counts_against_the_budget(cloud, monkeypatch):
    cloud(provider="vast", gpus=(GpuSpec(A40, 0.4, traffic_price=0.01),))
    counters = Path("../net-dev").absolute()
    counters.write_text(f"lo: 5{' 0' * 15}\neth0: 1000{' 0' * 15}\n")
    own_counters = changed_agent("gate/probes/resources.py", "/proc/net/dev", str(counters))
    monkeypatch.setattr(start_command.archive, "build", own_counters)
    downloads = f"open({str(counters)!r}, 'w').write('eth0: 200000001000' + ' 0' * 15)\n{SLEEPS}"
    assert supervise_here(downloads, "--budget", "1").outcome == "over-budget"
    assert Store().find("id").cost(0) == pytest.approx(2.09, abs=0.02)


def test_results_that_come_home_from_vast_are_billed_at_its_price_for_uploads(cloud):
    cloud(provider="vast", gpus=(GpuSpec(A40, 0.4, traffic_price=0, upload_price=100),))
    done = run_job("import os; open('result', 'wb').write(os.urandom(10**7))")
    assert done.report["attempts"][0]["traffic_usd"] == pytest.approx(1, abs=0.1)


@BOTH
@pytest.mark.parametrize("fault", ["pull-fails", "pull-cut", "pull-unauthorized", "host-disk-full"])
def test_a_host_that_cannot_pull_is_left_at_once(cloud, provider, fault):
    cloud(provider=provider, gpus=(GpuSpec(A40, 0.4, hosts=(HostSpec(fault=fault), HostSpec())),))
    assert blames(run_job("")) == ["host", None]


def test_no_space_on_a_second_host_is_the_fault_of_the_disk_that_was_asked_for(cloud):
    cloud(gpus=(GpuSpec(A40, 0.4, hosts=(HostSpec(fault="host-disk-full"),) * 3),))
    done = run_job("")
    assert (done.returncode, blames(done)) == (84, ["host", "config"])
    assert "Raise --disk" in done.stderr


@pytest.mark.parametrize(("is_public", "blame"), [(True, "host"), (False, "image")])
def test_unauthorized_is_the_hosts_fault_only_if_we_read_the_image_without_a_login(
    is_public, blame
):
    error = boot_errors.find("error pulling image: unauthorized: authentication required")
    assert error.judge(is_public=is_public, is_repeated=False).blame == blame


def test_a_log_that_takes_seconds_to_begin_is_waited_for(cloud):
    hosts = (HostSpec(fault="pull-fails"), HostSpec())
    cloud(gpus=(GpuSpec(A40, 0.4, hosts=hosts),), faults=(Fault("slow-log", times=99),))
    done = run_job("", "--boot-timeout", "60s")
    assert (blames(done), "cannot pull" in done.stderr) == (["host", None], True), done.stderr


def test_a_volume_that_refuses_chmod(cloud):
    cloud(volumes=(Volume("vol", chmod=False),), images=(ImageSpec(torch="2.4.1+cu124"),))
    write({"data/input": "in", "ck/step": "1"})
    source = "import shutil; shutil.copyfile('data/input', 'ck/step')"
    done = run_job(source, "--volume", "vol", "--setup", "pip --version", "--checkpoint-dir", "ck")
    assert (done.returncode, results()) == (0, {"ck/step": b"in"}), done.stderr


def test_a_pod_that_the_console_starts_without_a_gpu_gives_up_its_results(cloud):
    simulator = cloud(faults=(Fault("start-refused", times=999),))
    source = f"print('ready')\n{wait_for('../go')}open('result', 'w').write('x')"
    process, run_id = start_job(source, "--linger", "1s")
    kill_the_launcher(process, run_id)
    Path("../go").touch()
    eventually(lambda: only_pod(simulator).state == "stopped")
    with start(run_id, command="attach") as attached:
        next(line for line in attached.stderr if "RunPod's console" in line)
        with simulator.world.lock:
            only_pod(simulator).start_without_a_gpu()
        attached.communicate()
    assert (attached.returncode, results()) == (0, {"result": b"x"})


def test_runpods_switch_for_a_package_that_its_images_lack_is_dropped_unless_the_user_sets_it(
    cloud,
):
    cloud(images=(ImageSpec(env=("HF_HUB_ENABLE_HF_TRANSFER=1",)),))
    source = "import os; print(os.environ.get('HF_HUB_ENABLE_HF_TRANSFER'))"
    assert run_job(source).stdout == "None\n"
    assert run_job(source, "--env", "HF_HUB_ENABLE_HF_TRANSFER=1").stdout == "1\n"


def test_a_proxy_that_cuts_requests_into_chunks(cloud):
    cloud(faults=(Fault("proxy-chunks", times=9999),))
    write({"big": os.urandom(5 << 20)})
    assert run_job("import shutil; shutil.copy('big', 'copy')").returncode == 0
    assert results() == {"copy": Path("big").read_bytes()}


def abandon_while_it_boots(simulator, *options):
    write({"job.py": ""})
    process = start("job.py", "--boot-timeout", "4s", *options)
    eventually(lambda: simulator.world.pods)
    (run,) = Store().all()
    kill_the_launcher(process, run.id)
    return run.id


@pytest.mark.parametrize(("provider", "end"), [("runpod", "deleted"), ("vast", "stopped")])
def test_a_loader_whose_delete_is_refused_tries_the_other_ways(cloud, provider, end):
    simulator = cloud(provider=provider, boot_seconds=2, faults=(Fault("pod-key-refused", 999),))
    run_id = abandon_while_it_boots(simulator)
    eventually(lambda: only_pod(simulator).state == end)
    assert only_pod(simulator).ended_by == "pod"
    podguard("cancel", run_id)


def test_on_a_network_volume_the_loader_deletes_its_pod_although_a_job_has_run(cloud):
    simulator = cloud(boot_seconds=2, volumes=(Volume("vol"),))
    run_id = abandon_while_it_boots(simulator, "--volume", "vol")
    write({f"volume-vol/.podguard/{run_id}/baseline.json": "{}"}, simulator.world.root)
    eventually(lambda: only_pod(simulator).state == "deleted")
    assert only_pod(simulator).ended_by == "pod"


def test_an_agent_whose_stop_is_refused_tries_the_other_ways(cloud):
    simulator = cloud(faults=(Fault("pod-key-refused", 999),))
    process, run_id = start_job(f"print('ready')\n{wait_for('../go')}", "--linger", "1s")
    kill_the_launcher(process, run_id)
    Path("../go").touch()
    eventually(lambda: only_pod(simulator).state == "stopped")
    assert podguard("attach", run_id).returncode == 0


@BOTH
def test_the_loaders_timer_fires_although_its_volume_cannot_be_written(cloud, provider):
    hosts = (HostSpec(fault="bad-volume"),)
    simulator = cloud(provider=provider, boot_seconds=2, gpus=(GpuSpec(A40, 0.4, hosts=hosts),))
    abandon_while_it_boots(simulator)
    eventually(lambda: not simulator.world.living)
    assert only_pod(simulator).ended_by == "pod"


def test_a_volume_that_cannot_be_written_is_read_off_the_log(cloud):
    cloud(gpus=(GpuSpec(A40, 0.4, hosts=(HostSpec(fault="bad-volume"), HostSpec())),))
    assert blames(run_job("")) == ["host", None]
