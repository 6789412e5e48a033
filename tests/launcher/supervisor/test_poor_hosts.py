"""Hosts that work, but not as well as was paid for."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from podguard.model.store import Store
from podguard.providers.sim.scenario import Fault, GpuSpec, HostSpec, ImageSpec
from podguard.supervisor.poor_hosts import shortfalls_in
from podguard_entrypoint.gate.facts import DownloadSource, Rate
from podguard_entrypoint.gate.report import conclude
from tests.support import parts, write
from tests.support.plans import dry_run, quote_for
from tests.support.rentals import A40, RTX_4090, RTX_5090, attempts, run_job, said, supervise_here

slow = pytest.mark.slow
BRAKED, CAPPED = HostSpec(fault="power-brake"), HostSpec(fault="power-capped")
WITH_TORCH = (ImageSpec(torch="2.4.1+cu124"),)
REPLACED = ["poor-host", "finished"]


def hosts(cloud, *specs, provider="vast", **more):
    return cloud(provider=provider, gpus=(GpuSpec(A40, 0.4, hosts=specs),), **more)


def fetching(server):
    """Return the options of a job whose setup names a file, and need not really fetch it."""
    return "--setup", f"true || wget {server.url}/data.zip"


def warnings():
    return " ".join(Store().find("id").warnings)


@pytest.mark.parametrize("provider", ["vast", pytest.param("runpod", marks=slow)])
def test_a_card_under_a_power_brake_is_replaced_before_the_upload(cloud, provider):
    hosts(cloud, BRAKED, HostSpec(), provider=provider)
    done = run_job("print('once')")
    first, _ = done.report["attempts"]
    assert (done.returncode, done.stdout, done.report["warnings"]) == (0, "once\n", [])
    assert (first["reason"], first["blame"]) == ("poor-host", "host")
    assert "power brake. --allow throttling,speed accepts that" in first["message"]
    assert done.stderr.count("Uploaded") == 1


@slow
def test_the_option_that_is_printed_keeps_it(cloud):
    hosts(cloud, BRAKED, HostSpec())
    assert supervise_here("", "--allow", "throttling,speed").outcome == "succeeded"
    assert (attempts("reason"), "power brake" in warnings()) == (["finished"], True)


@slow
def test_a_card_capped_at_200_watts_is_replaced(cloud):
    gpus = (GpuSpec(RTX_4090, 0.4, hosts=(CAPPED, HostSpec())),)
    cloud(provider="vast", gpus=gpus, images=WITH_TORCH)
    done = run_job("import torch; print('once')")
    first, second = done.report["attempts"]
    assert (done.stdout, first["reason"], done.report["warnings"]) == ("once\n", "poor-host", [])
    assert "53% of the matmul speed of a good one, under its power cap" in first["message"]
    assert [a["machine"]["power_limit_watts"] for a in (first, second)] == [[200], [350]]
    assert [a["machine"]["tflops"] for a in (first, second)] == [[84.5], [159]]


@slow
@pytest.mark.parametrize(
    ("host", "price", "options", "words"),
    [
        (HostSpec(watts=243), 0.4, [], "capped at 243 of its 350 W"),
        (CAPPED, 0.8, [], "a better host costs $0.8"),
        (CAPPED, 0.5, ["--timeout", "5s"], "a better host costs $0.5"),
        (CAPPED, 0.4, ["--allow", "speed"], "53% of the matmul speed"),
    ],
    ids=["a small loss", "a dear way out", "a short job", "allowed"],
)
def test_a_cap_only_warns_unless_the_loss_is_worth_the_move(cloud, host, price, options, words):
    gpus = (GpuSpec(RTX_4090, 0.4, hosts=(host,)), GpuSpec("NVIDIA L40S", price + 0.01))
    cloud(gpus=gpus, images=WITH_TORCH, boot_seconds=3)
    done = run_job("exit()\nimport torch", *options)
    assert [attempt["reason"] for attempt in done.report["attempts"]] == ["finished"]
    assert words in done.stderr


@slow
@pytest.mark.parametrize("fault", ["slow", "overheats"])
def test_a_host_that_shows_itself_poor_under_load_never_gets_the_job(cloud, fault):
    hosts(cloud, HostSpec(fault=fault), HostSpec(), images=WITH_TORCH)
    done = run_job("import torch; print('once')")
    assert [attempt["reason"] for attempt in done.report["attempts"]] == REPLACED
    assert done.stdout == "once\n"


@slow
def test_a_poor_machine_goes_last_in_later_runs_and_is_still_to_be_had(cloud):
    slow_one = GpuSpec(A40, 0.3, hosts=(HostSpec(fault="slow"),))
    cloud(provider="vast", gpus=(slow_one, GpuSpec(RTX_4090, 0.9)))
    assert supervise_here("").outcome == "succeeded"
    assert "since a better host costs $0.9" in warnings()
    assert dry_run("job.py").gpus == ["RTX 4090", "RTX 4090", "A40"]
    only = dry_run("job.py", "--gpu", "a40")
    assert only.gpus == ["A40"]
    assert "found to be poor" in " ".join(only.warnings)


@slow
@pytest.mark.parametrize(
    ("provider", "count", "options", "pods", "why"),
    [
        ("vast", 5, [], 3, "2 poor hosts have been replaced already"),
        ("vast", 5, ["--max-attempts", "2"], 2, "this is the last attempt"),
        ("vast", 5, ["--budget", "0.1"], 1, "the budget is too small"),
        ("vast", 1, [], 1, "no better host is on offer"),
        ("runpod", 1, [], 2, "no better host is on offer"),
    ],
)
def test_slow_is_not_broken(cloud, provider, count, options, pods, why):
    hosts(cloud, *[BRAKED] * count, provider=provider, images=(ImageSpec(size_gb=9),))
    assert supervise_here("", *options).outcome == "succeeded"
    assert attempts("reason") == ["poor-host"] * (pods - 1) + ["finished"]
    assert (
        f"--allow throttling,speed accepts that. The run goes on there, since {why}" in warnings()
    )


@slow
def test_on_runpod_another_data_centre_is_asked_for(cloud):
    simulator = hosts(cloud, BRAKED, BRAKED, HostSpec(datacenter="US-TX-3"), provider="runpod")
    supervise_here("")
    assert attempts("reason") == REPLACED
    assert list(simulator.world.pods.values())[1].request["dataCenterIds"] == ["US-TX-3"]


@slow
def test_if_the_other_data_centre_has_no_card_after_all_the_poor_one_will_do(cloud):
    faults = (Fault("no-capacity", skip=1),)
    hosts(cloud, BRAKED, HostSpec(datacenter="US-TX-3"), provider="runpod", faults=faults)
    assert supervise_here("").outcome == "succeeded"
    assert "no-capacity" in [attempt.reason for attempt in Store().find("id").attempts]


@slow
def test_a_host_is_not_given_up_for_one_that_would_rank_behind_it(cloud):
    gpus = (GpuSpec(A40, 0.4, hosts=(BRAKED,)), GpuSpec(RTX_5090, 0.5))
    image = ImageSpec(torch="2.4.1+cu124", targets="sm_86 compute_86")
    cloud(provider="vast", gpus=gpus, images=(image,))
    supervise_here("")
    assert attempts("reason") == ["finished"]


@slow
@pytest.mark.heavy
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("slow-network", "kB/s, and --min-download asks for 5.0 MB/s"),
        ("no-network", "cannot reach"),
    ],
)
def test_a_host_that_cannot_fetch_the_jobs_packages_is_replaced(cloud, index, fault, words):
    hosts(cloud, HostSpec(fault=fault), HostSpec(), images=(ImageSpec(torch="2.4.1+cu124"),))
    index.folders.insert(0, parts.part("setup-wheels"))
    index.add("a", files={"a.py": "", "weights": os.urandom(8_000_000)})
    write({"requirements.txt": "a"})
    assert supervise_here("import a", "--min-download", "5").outcome == "succeeded"
    assert attempts("reason") == REPLACED
    assert words in attempts("message")[0]


@slow
def test_a_host_without_a_route_to_the_hub_is_replaced(cloud, downloads):
    hosts(cloud, HostSpec(fault="no-network"), HostSpec())
    source = "def load():\n    import transformers; AutoModel.from_pretrained('org/model')"
    hub = downloads(pages={"/api/models/org/model/tree/main?recursive=true": 404})
    supervise_here(source, "--env", f"HF_ENDPOINT={hub.url}", "--min-download", "0.5")
    assert attempts("reason") == REPLACED
    assert attempts("machine")[1]["download_bytes_per_second"]["127.0.0.1"] > 500_000


@slow
@pytest.mark.parametrize("options", [[], ["--min-download", "0"]])
def test_nothing_is_measured_for_a_job_that_downloads_nothing_or_on_request(
    cloud, downloads, options
):
    hosts(cloud, HostSpec(fault="no-network"), HostSpec())
    server = downloads()
    supervise_here("", *options, *(fetching(server) if options else ()))
    assert (attempts("reason"), server.requests, warnings()) == (["finished"], [], "")


@slow
@pytest.mark.parametrize("is_dead", [False, True])
def test_a_source_that_is_as_bad_from_home_is_not_the_hosts_fault(cloud, downloads, is_dead):
    hosts(cloud, HostSpec(), HostSpec())
    server = downloads(rate=200_000)
    server.url = "http://127.0.0.1:9" if is_dead else server.url
    supervise_here("", *fetching(server))
    assert attempts("reason") == ["finished"]
    assert ("Nor can this machine" if is_dead else "slow from here too") in warnings()


@pytest.mark.parametrize(
    ("rate", "is_host_fault", "matters_to_others"),
    [
        (Rate("pypi.org", 1e6), True, True),
        (Rate("pypi.org", 60e6), True, False),
        (Rate("pip.corp.example", 1e6), False, True),
        (Rate("pip.corp.example", unreachable="Name or service not known"), False, True),
    ],
)
def test_whose_fault_a_slow_index_is(cloud, monkeypatch, rate, is_host_fault, matters_to_others):
    cloud()
    write({"job.py": ""})
    plan = quote_for(["job.py", "--min-download", "100"], Store()).plan
    plan = replace(plan, task=replace(plan.task, sources=(DownloadSource("index"),)))
    monkeypatch.setenv("UV_DEFAULT_INDEX", "https://pypi.org/simple")
    (found,) = shortfalls_in(conclude([])._replace(downloads=(rate,)), plan)
    assert (found.is_host_fault, found.matters_to_others) == (is_host_fault, matters_to_others)


SETUP = """\
import os, sys, time, urllib.request
if os.environ["PODGUARD_ATTEMPT"] == "1":
    answer, until = urllib.request.urlopen(sys.argv[1]), time.monotonic() + int(sys.argv[2])
    while time.monotonic() < until:
        {}
"""


@slow
@pytest.mark.parametrize(
    ("server", "step", "seconds", "reasons"),
    [
        ({"rate": 60_000}, "answer.read(10_000)", 200, REPLACED),
        ({"stalls_after": 10_000}, "answer.read(10_000)", 200, REPLACED),
        ({"rate": 3_000_000, "size": 10**9}, "answer.read(100_000)", 12, ["finished"]),
        ({"stalls_after": 10_000}, "answer.close(); time.sleep(1)", 12, ["finished"]),
    ],
    ids=["a crawl", "an open but idle connection", "a download", "a wait for something else"],
)
def test_a_setup_that_only_waits_for_the_network_moves(
    cloud, downloads, server, step, seconds, reasons
):
    hosts(cloud, HostSpec(), HostSpec())
    write({"fetch.py": SETUP.format(step)})
    setup = f"python fetch.py {downloads(**server).url} {seconds}"
    assert supervise_here("", "--setup", setup, stalled_setup=7).outcome == "succeeded"
    assert attempts("reason") == reasons
    assert ("Setup has waited for the network" in said()) == (reasons == REPLACED)


@slow
def test_a_setup_that_stalls_on_a_second_host_too_is_left_to_finish(cloud, downloads):
    hosts(cloud, *[HostSpec()] * 3)
    write({"fetch.py": SETUP.format("time.sleep(1)").replace('== "1"', '!= "0"')})
    setup = f"python fetch.py {downloads(stalls_after=10_000).url} 20"
    assert supervise_here("", "--setup", setup, stalled_setup=5).outcome == "succeeded"
    assert attempts("reason") == REPLACED
    assert not any(each.is_poor for each in quote_for(["job.py"], Store()).candidates)


@slow
@pytest.mark.parametrize("provider", ["runpod", "vast"])
def test_a_host_with_16_gb_of_ram_is_not_rented_for_a_job_that_asks_for_more(cloud, provider):
    large = HostSpec(ram_gb=64, cpus=16)
    hosts(
        cloud, HostSpec(ram_gb=16, cpus=16), HostSpec(ram_gb=64, cpus=2), large, provider=provider
    )
    supervise_here("", "--min-ram", "64", "--min-cpus", "8")
    assert [(each["ram_bytes"], each["cpus"]) for each in attempts("machine")] == [(64e9, 16)]


@slow
def test_a_host_that_has_less_than_it_was_sold_with_is_replaced(cloud, monkeypatch):
    simulator = hosts(cloud, HostSpec(ram_gb=64), HostSpec(ram_gb=64))
    add = simulator.world.add

    def add_with_less(pod, **options):
        if not simulator.world.pods:
            pod.machine = type(pod.machine)(1, pod.machine.gpu, HostSpec(ram_gb=16, cpus=2))
        add(pod, **options)

    monkeypatch.setattr(simulator.world, "add", add_with_less)
    supervise_here("", "--min-ram", "64", "--min-cpus", "8")
    assert attempts("reason") == REPLACED
    assert "16 GB of RAM, and --min-ram asks for 64 GB. The pod has 2 CPUs" in said()
    assert not any(each.is_poor for each in quote_for(["job.py"], Store()).candidates)


@pytest.mark.parametrize(
    ("script", "options", "sources"),
    [
        ("print('a/b')", [], []),
        ("import transformers\nM.from_pretrained('org/m')", [], [("model", ["org/m"])]),
        ("import transformers\nM.from_pretrained('org/m')", ["--env", "HF_HUB_OFFLINE=1"], []),
        ("M.from_pretrained('org/m')", ["--env", "HF_HUB_OFFLINE=false"], [("model", ["org/m"])]),
        ("from datasets import load_dataset\nload_dataset('org/d')", [], [("dataset", ["org/d"])]),
        ("load_dataset('csv'), M.from_pretrained('./saved')", [], []),
        ("", ["--setup", "curl -LO 'https://a.test/d.tar.gz' && tar xf d.tar.gz"], [("file", ())]),
        ("", ["--setup", "curl -T mine.zip https://a.test/mine.zip"], []),
        ("", ["--setup", "curl https://a.test/hook; wget https://a.test/d.zip?once=1"], []),
        ("", ["--setup", "pip install b"], [("index", ["uv", "b"])]),
        ("", ["--setup", "pip install --no-index -f wheels b"], []),
    ],
)
def test_which_sources_a_job_has(cloud, script, options, sources):
    cloud()
    Path("job.py").write_text(script)
    task = quote_for(["job.py", "--force", *options], Store()).plan.task
    assert [(source.kind, source.names) for source in task.sources] == sources
