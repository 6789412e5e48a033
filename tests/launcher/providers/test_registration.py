"""A provider is one registration, and nothing else needs to know of it."""

import contextlib
import os
import threading
from dataclasses import replace
from unittest import mock

import pytest

from podguard import providers
from podguard.model.offer import Endpoint
from podguard.model.store import Store
from podguard.pods import start_command
from podguard.pods.channel import Channel, UnreachableError
from podguard.providers import keys
from podguard.supervisor import ownership
from podguard.supervisor.loop import supervise
from podguard.supervisor.results import Copies
from podguard.system.clock import Clock
from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.protocol import calls
from tests.support import conformance, eventually, toy_cluster, toy_provider
from tests.support.records import attempt_of, lease_of, run_of
from tests.support.rentals import TIMEOUTS, attempts, results, supervise_here


@pytest.fixture
def toy(monkeypatch):
    """Return a function that connects to the toy provider."""
    monkeypatch.setattr(providers, "_REGISTERED", dict(providers._REGISTERED))
    monkeypatch.setenv("TOY_KEY", "the-accounts-key")
    providers.register(toy_provider.REGISTRATION)
    return lambda: providers.connect(providers.named("toy").locate(os.environ))


@pytest.mark.parametrize("check", conformance.CHECKS)
def test_a_provider_from_outside_passes_the_conformance_suite(toy, check):
    check(toy(), "image")


def test_its_key_is_required_and_kept_out_of_pods(toy, monkeypatch):
    assert keys.is_among(["--token=the-accounts-key"])
    monkeypatch.delenv("TOY_KEY")
    with pytest.raises(UsageError, match="set TOY_KEY"):
        toy()


def test_its_agent_ends_the_pod_with_the_calls_that_it_names(toy, serve, monkeypatch):
    asked = []

    def answer(request):
        asked.append((request.command, request.path, request.headers["Authorization"]))
        return 200, {}, b"{}"

    monkeypatch.setenv("TOY_URL", serve(answer))
    provider, run = toy(), run_of()
    attempt = attempt_of(lease_of(secret="secret"))
    loader = start_command.LoaderSettings("/workspace/p/r/a", run.agent_path, 600, False)
    env = start_command.variables(loader, "secret", None, provider.self_termination())
    request = conformance.request_for(provider, "image")
    pod = provider.create(replace(request, command=start_command.start_command(), env=env))
    attempt.lease.address = pod.address

    def dismiss():
        with contextlib.suppress(UnreachableError):
            return Channel(attempt.lease, run.agent_path).call(calls.Dismiss()) is None

    try:
        eventually(dismiss)
        assert eventually(lambda: asked)[0] == ("DELETE", f"/pods/{pod.id}", "Bearer the pod's")
    finally:
        provider.delete(pod.id)


def test_an_unknown_provider_gets_nobodys_key():
    with pytest.raises(UsageError, match="no provider 'other'"):
        providers.connect(Endpoint("other"))


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setattr(providers, "_REGISTERED", dict(providers._REGISTERED))
    monkeypatch.setenv("PODGUARD_PROVIDER", "cluster")
    monkeypatch.setenv("PODGUARD_IMAGE", "127.0.0.1:9/example/job:1")
    providers.register(toy_cluster.registration())
    provider = providers.connect(Endpoint("cluster"))
    yield provider
    for pod in provider.pods():
        provider.delete(pod.id)


@pytest.mark.parametrize("check", conformance.CHECKS)
def test_a_cluster_passes_the_conformance_suite(cluster, check):
    check(cluster, "image")


def test_a_provider_that_queues_cannot_stop_and_has_no_public_port_completes_a_run(cluster):
    assert supervise_here("open('result', 'w').write('x')").outcome == "succeeded"
    assert results() == {"result": b"x"}
    assert cluster.pods() == []


def test_the_time_in_a_queue_is_neither_billed_nor_a_slow_boot(cluster):
    toy_cluster.HOLD.touch()
    threading.Timer(4, toy_cluster.HOLD.absolute().unlink).start()
    assert supervise_here("", "--boot-timeout", "3.9s").outcome == "succeeded"
    (lease,) = Store().find("id").leases
    assert lease.bill[0].since - lease.began > 3


def test_a_request_leaves_the_queue_when_its_wait_is_over(cluster):
    toy_cluster.HOLD.touch()
    assert supervise_here("", "--wait", "1s").exit_code == 85
    assert attempts("reason") == ["queued-too-long"]
    assert cluster.pods() == []


def test_results_that_cannot_come_home_stay_in_a_pod_that_cannot_stop(cluster):
    with mock.patch.object(Copies, "finish", side_effect=OSError("no room")):
        assert supervise_here("open('result', 'w').write('x')").outcome == "uncollected"
    assert len(cluster.pods()) == 1
    ownership.reopen(Store(), "id")
    supervise("id", Clock(), TIMEOUTS)
    assert results() == {"result": b"x"}
    assert cluster.pods() == []
