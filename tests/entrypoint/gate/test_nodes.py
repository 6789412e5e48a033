"""Who a node is, and how the nodes of a job meet."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.gate.nodes.meeting import AbsentNodesError, Meeting, unused_port
from podguard_entrypoint.gate.nodes.membership import Membership, from_env
from tests.support import eventually
from tests.support.machines import card, gate

KUBEFLOW = {"PET_NODE_RANK": "1", "PET_NNODES": "2", "RANK": "1", "WORLD_SIZE": "16"}
RUNPOD = {"NODE_RANK": "1", "NUM_NODES": "2", "WORLD_SIZE": "16"}


@pytest.mark.parametrize(
    "env",
    [
        {**KUBEFLOW, "MASTER_ADDR": "10.0.0.1"},
        {**RUNPOD, "MASTER_ADDR": "10.0.0.1/24"},
        {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "10.0.0.1"},
        {"DSTACK_NODE_RANK": "1", "DSTACK_NODES_NUM": "2", "DSTACK_MASTER_NODE_IP": "10.0.0.1"},
    ],
)
def test_a_node_learns_its_place(env):
    assert from_env(env)[:4] == (1, 2, "10.0.0.1", 29500)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({}, "how many nodes"),
        ({"NUM_NODES": "2"}, "which node this is"),
        (RUNPOD, "the first node's address"),
        ({**KUBEFLOW, "PET_NNODES": "1:4"}, "one whole number in PET_NNODES"),
        ({**RUNPOD, "NODE_RANK": "2"}, "there are only 2"),
    ],
)
def test_what_is_missing_is_named(env, words):
    with pytest.raises(UsageError, match=words):
        from_env(env)


def test_one_node_is_checked_alone():
    env = {**card(), "NUM_NODES": "1"}
    assert gate("--across-nodes", "--static", env=env).json == gate("--static", env=env).json


def attend(rank, port, *, timeout=30, shares=True):
    try:
        member = Membership(rank, 3, "127.0.0.1", port, "", timeout)
        with contextlib.closing(Meeting(member)) as meeting:
            return meeting.share(rank * 10, 30) if shares else None
    except AbsentNodesError as error:
        return {"absent": error.ranks}


def test_all_learn_what_each_has_found_although_a_stranger_calls():
    port = unused_port()
    with ThreadPoolExecutor(3) as pool, socket.socket() as stranger:
        head = pool.submit(attend, 0, port)
        eventually(lambda: stranger.connect_ex(("127.0.0.1", port)) == 0)
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        others = [pool.submit(attend, rank, port) for rank in (2, 1)]
        assert [each.result() for each in (head, *others)] == [[0, 10, 20]] * 3


def test_all_learn_who_has_not_come():
    port = unused_port()
    with ThreadPoolExecutor(2) as pool:
        came = [pool.submit(attend, rank, port, timeout=3) for rank in (0, 2)]
        assert [each.result() for each in came] == [{"absent": [1]}] * 2


def test_all_learn_who_has_left():
    port = unused_port()
    with ThreadPoolExecutor(3) as pool:
        came = [pool.submit(attend, rank, port, shares=rank < 2) for rank in range(3)]
        assert [each.result() for each in came] == [{"absent": [2]}, {"absent": [2]}, None]
