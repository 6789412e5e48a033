"""What a pod measures of its machine and of its job."""

import json
import os

import pytest

from podguard_entrypoint.agent.output import Output
from podguard_entrypoint.agent.state import AgentState
from podguard_entrypoint.agent.usage import Reading, Sampler, UsageTotals
from podguard_entrypoint.child import Child
from podguard_entrypoint.gate.facts import DownloadSource
from podguard_entrypoint.gate.probes import download_rate, resources
from podguard_entrypoint.gate.probes.download_rate import measure
from podguard_entrypoint.gate.probes.processes import Family, Work
from tests.support import eventually, write
from tests.support.downloads import Downloads
from tests.support.machines import card, environment, gate

FLOOR = 1e6
CGROUP = "sys/fs/cgroup/"


@pytest.mark.parametrize(
    ("files", "cpus", "gib"),
    [
        ({"cpu.max": "765000 100000\n", "memory.max": f"{16 << 30}\n"}, 7.65, 16),
        ({"cpu.max": "max 100000\n", "memory.max": "max\n"}, 128, 512),
        ({"cpuset.cpus.effective": "0-3,8,10-11\n", "memory.max": f"{1 << 50}\n"}, 7, 512),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2, 512),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 128, 512),
        ({"memory/memory.limit_in_bytes": f"{8 << 30}\n"}, 128, 8),
    ],
)
def test_ram_and_cpus_are_the_containers_and_not_the_hosts(files, cpus, gib):
    files = {"cpuset.cpus.effective": "0-127\n", **files}
    write({CGROUP + name: text for name, text in files.items()})
    write({"proc/meminfo": f"MemTotal:  {512 << 20} kB\n"})
    assert (resources.cpus("."), resources.memory(".")) == (cpus, gib << 30)


@pytest.mark.parametrize(("fault", "check"), [("power-capped", "power"), ("narrow-pcie", "pcie")])
def test_a_held_back_gpu_warns_only_where_it_is_rented(fault, check):
    python = environment("env", {})

    def warnings(**env):
        verdict = gate("--python", python, env={**card(fault=fault), **env})
        return [f["check"] for f in verdict.with_status("warn") if f["blame"] == "host"]

    assert (warnings(), warnings(RUNPOD_POD_ID="abc", PODGUARD_ON_FAIL="exit")) == ([], [check])


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(download_rate, "TIMEOUT", 1.5)


@pytest.mark.parametrize(
    "page",
    [
        '<a href="../../a.tar.gz">a</a><a href="../../files/a-1.whl#sha256=0">a</a>',
        json.dumps({"files": [{"filename": "a-1.whl", "url": "/files/a-1.whl"}]}),
    ],
)
def test_an_index_is_measured_by_one_of_its_wheels(page, monkeypatch):
    with Downloads(pages={"/simple/uv/": 404, "/simple/a/": page}) as server:
        monkeypatch.setenv("PIP_INDEX_URL", f"{server.url.replace('//', '//me:p%40ss@')}/simple")
        rate = measure(DownloadSource("index", names=["uv", "a"]), FLOOR)
    assert (rate.host, rate.unreachable) == ("127.0.0.1", None)
    assert rate.bytes_per_second > FLOOR
    path, headers = server.requests[-1]
    assert (path, headers["Authorization"]) == ("/files/a-1.whl", "Basic bWU6cEBzcw==")
    assert int(headers["Range"].partition("-")[2]) < download_rate.MOST_BYTES


def test_the_hub_is_measured_by_the_largest_file_and_the_token_follows_no_redirect(monkeypatch):
    files = json.dumps([{"path": "config.json", "size": 9}, {"path": "w 1.gguf", "size": 10**9}])
    with Downloads() as store, Downloads() as hub:
        hub.pages["/api/models/org/m/tree/main?recursive=true"] = files
        hub.pages["/org/m/resolve/main/w%201.gguf"] = (302, f"{store.url}/blob")
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", "hf_secret")
        source = DownloadSource("model", names=["org/m"])
        assert measure(source, FLOOR).bytes_per_second > FLOOR
        write({".cache/huggingface/hub/models--org--m/x": ""}, "../home")
        assert measure(source, FLOOR).bytes_per_second is None
    assert [headers["Authorization"] for _, headers in hub.requests] == ["Bearer hf_secret"] * 2
    assert [headers["Authorization"] for _, headers in store.requests] == [None]


@pytest.mark.parametrize("server", [{"rate": 270_000}, {"stalls_after": 20_000}])
def test_a_slow_or_stalled_transfer_is_measured_within_the_deadline(server, impatient):
    with Downloads(**server) as slow:
        rate = measure(DownloadSource("file", f"{slow.url}/a.zip"), FLOOR)
    assert 0 < rate.bytes_per_second < FLOOR


def test_no_more_than_the_limit_is_read_however_high_the_floor():
    trial = download_rate._Trial
    with Downloads(size=10**10) as server:  # which ignores the range that it is asked for
        endless = trial(DownloadSource("file"), f"{server.url}/a.zip", 1e15, 7_000_000)
        assert endless.run() > 0
    assert endless._bytes_left == 0


@pytest.mark.parametrize("server", [{"size": 2000, "rate": 1000}, {"pages": {"/a.zip": 403}}])
def test_a_small_file_or_a_refusal_says_nothing_against_the_host(server):
    with Downloads(**server) as source:
        assert measure(DownloadSource("file", f"{source.url}/a.zip"), FLOOR)[1:] == (None, None)


def test_no_answer_is_told_from_a_missing_certificate():
    with Downloads() as plain:
        url = f"{plain.url}/a.zip"
        assert measure(DownloadSource("file", url.replace("http", "https")), FLOOR)[1:] == (
            None,
            None,
        )
    assert "refused" in measure(DownloadSource("file", url), FLOOR).unreachable


STILL = Work(cpu_seconds=9, read=10**6, written=10**6, page_faults=5, ram=10**9)
IDLE_GPU = {"percent": 0, "memory": 10**9, "watts": 30, "ecc_errors": 0}
IDLE_GPU.update(memory_percent=0, power_limit=300)


def after(*changes):
    totals = UsageTotals(Reading(0, STILL))
    for number, change in enumerate(changes, 1):
        totals.add(Reading(2 * number, **{"work": STILL, "gpus": [IDLE_GPU], **change}))
    return totals.usage


@pytest.mark.parametrize(
    "change",
    [
        {"gpus": [IDLE_GPU, {**IDLE_GPU, "percent": 1}]},
        {"work": STILL._replace(cpu_seconds=9.1)},
        {"work": STILL._replace(written=10**6 + 1)},
        {"work": STILL._replace(read=2 * 10**6)},
        {"work": STILL._replace(page_faults=6)},
        {"work": STILL._replace(cpu_seconds=1)},  # a process has ended
        {"work": None},
        {"wants_a_cpu": True},
        {"gpus": (), "holds_an_unread_gpu": True},
        {"processes": frozenset({7})},
        {"output": 1},
        {"received": 120_000},
        {"sent": 120_000, "own_traffic": 6000},
    ],
    ids=str,
)
def test_any_one_sign_of_life_counts(change):
    assert (after({}, {}).still_for, after({}, change).still_for) == (4, 0)


def test_the_agents_own_helpers_are_no_part_of_the_job_and_any_other_process_is():
    os.makedirs("run/attempt-1")
    state = AgentState("run/attempt-1", has_own_container=True)
    sampler = Sampler(
        state, Output("output", state.changed), Family(0, lambda _: False), is_job=True
    )
    sampler.close()
    with Child.of_module("gate.probes.imports", []) as helper, Child(["sleep", "60"]) as job:
        eventually(lambda: job.pid in sampler._read().processes)
        assert helper.pid not in sampler._read().processes


def test_traffic_while_the_agent_sends_to_a_bucket_counts_neither_way():
    sending = {"sent": 120_000, "transfer_ticks": 3}
    assert (after({}, sending).still_for, after({}, sending, sending).still_for) == (2, 4)
    assert after({}, {**sending, "output": 1}).still_for == 0


@pytest.mark.parametrize(
    "change",
    [
        {"work": STILL._replace(cpu_seconds=9.01)},
        {"received": 5000, "sent": 10**8, "own_traffic": 10**8 + 6000},
        {"gpus": ()},
    ],
    ids=["a timer", "the launcher's traffic", "an unread GPU that it does not hold"],
)
def test_what_a_hung_job_also_shows_is_no_sign_of_life(change):
    assert after({}, change).still_for == 4


def test_means_peaks_and_new_errors():
    busy = {**IDLE_GPU, "percent": 90, "memory": 8 * 10**9, "watts": 300, "ecc_errors": 2}
    usage = after({"gpus": [IDLE_GPU] * 2}, {"gpus": [busy, IDLE_GPU]}, {"gpus": ()})
    assert (usage.mean_gpu_percent, usage.mean_watts, usage.gpu_percent) == (22.5, 195, None)
    assert (usage.peak_gpu_memory, usage.gpus_used, usage.new_ecc_errors) == (8 * 10**9, 1, 2)
