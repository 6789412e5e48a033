"""`podguard-entrypoint --across-nodes` on hosts that only a network joins."""

import json
import subprocess

import pytest

from podguard_entrypoint import archive

pytestmark = pytest.mark.slow

ADDRESSES = "10.77.0.11\n10.77.0.12"
VARIABLES = {
    "skypilot": ("SKYPILOT_NODE_RANK={}", "SKYPILOT_NUM_NODES=2", f"SKYPILOT_NODE_IPS={ADDRESSES}"),
    "dstack": ("DSTACK_NODE_RANK={}", "DSTACK_NODES_NUM=2", f"DSTACK_NODES_IPS={ADDRESSES}"),
    "kubernetes": ("JOB_COMPLETION_INDEX={}", "NUM_NODES=2", "MASTER_ADDR=n1"),
}
JOB = ("--", "python", "-c", "import os, torch; print(os.environ['GLOO_SOCKET_IFNAME'])")


def gates(network, hosts, variables, *arguments):
    """Return each node's exit code, report and output. It is the gate that Kubernetes gets."""
    (gate := network.folder / "gate.pyz").write_bytes(archive.build(small=True))
    started = [
        subprocess.Popen(
            host.command(
                *(each.format(rank) for each in variables),
                *("python", gate, "--across-nodes", "--json", *arguments),
            ),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, host in hosts.items()
    ]
    ended = [(each.communicate(), each.returncode) for each in started]
    return [(code, json.loads(err.splitlines()[0]), out) for (out, err), code in ended]


def messages(report, status):
    return [each["message"] for each in report["findings"] if each["status"] == status]


@pytest.mark.parametrize("platform", VARIABLES)
def test_the_job_starts_on_all_nodes_after_an_all_reduce(network, platform):
    hosts = {rank: network.add(f"n{rank + 1}") for rank in range(2)}
    for code, report, output in gates(network, hosts, VARIABLES[platform], *JOB):
        assert (code, output) == (0, "eth0\n"), report["findings"]
        assert "An all-reduce across 2 nodes and 2 GPUs matched" in messages(report, "pass")[-1]


def test_one_bad_card_keeps_every_node_from_starting(network):
    hosts = {0: network.add("n1"), 1: network.add("n2", fault="ecc")}
    for code, report, output in gates(network, hosts, VARIABLES["dstack"], *JOB):
        assert (code, output) == (82, "")
        assert messages(report, "fail")[0].startswith("On node n2: ")


def test_nodes_that_pass_alone_and_cannot_add_up_together_fail(network):
    hosts = {rank: network.add(f"n{rank + 1}", fault="broken-links") for rank in range(2)}
    for code, report, _ in gates(network, hosts, VARIABLES["dstack"], *JOB):
        assert code == 82
        assert messages(report, "fail")[0].startswith("An all-reduce across the nodes failed")


@pytest.mark.parametrize(("rank", "absent"), [(0, "1 (10.77.0.12)"), (1, "0 (10.77.0.11)")])
def test_the_node_that_does_not_come_is_named(network, rank, absent):
    hosts = {rank: network.add(f"n{rank + 1}", torch=False)}
    variables = (*VARIABLES["skypilot"], "PODGUARD_NODES_TIMEOUT=2s")
    ((code, report, _),) = gates(network, hosts, variables, "--", "true")
    assert (code, messages(report, "fail")) == (82, [f"Node {absent} did not come within 2s."])
