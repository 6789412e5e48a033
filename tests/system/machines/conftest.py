import contextlib
import os
import signal

import pytest

from podguard.model.store import Store
from tests.support.hosts import Network
from tests.support.rentals import supervisors_of


@pytest.fixture
def network(monkeypatch):
    """After every test, no host may hold a run's folder."""
    with Network() as started:
        for name, value in started.variables.items():
            monkeypatch.setenv(name, value)
        yield started
        # Without the network's own `ssh`, a supervisor would look for its hosts elsewhere.
        for run in Store().all():
            for pid in supervisors_of(run.batch or run.id):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        assert [host.pods() for host in started.hosts.values() if host.pods()] == []
