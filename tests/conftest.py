import itertools
import os
import runpy
import signal

import pytest

from tests.support import GUARD, ROOT

runpy.run_path(str(GUARD / "sitecustomize.py"))
# A shell starts a background command deaf to Ctrl-C, and the commands under test would be too.
signal.signal(signal.SIGINT, signal.default_int_handler)

_SETTINGS = ("PODGUARD_", "RUNPOD_", "VAST_", "DOCKER_", "CUDA_", "HF_", "XDG_", "VIRTUAL_ENV")
_SETTINGS += ("AWS_", "PIP_", "UV_", "WANDB_")
_NOWHERE = "http://127.0.0.1:9"  # uv is no Python, so only this keeps it on loopback


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own home, state and working folder, and none of the developer's keys."""
    for name in list(os.environ):
        if name.startswith(_SETTINGS) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name in ("home", "project"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PODGUARD_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("PIP_INDEX_URL", f"{_NOWHERE}/simple")
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("HF_ENDPOINT", _NOWHERE)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(GUARD), str(ROOT / "entrypoint")]))
    monkeypatch.chdir(tmp_path / "project")


@pytest.fixture(scope="session")
def s3():
    from tests.support import buckets  # which the Pythons of `make test-pythons` cannot import

    with buckets.s3_server() as port:
        yield port


def pytest_collection_modifyitems(config, items):
    """Spread each file's tests over a parallel run, so that some compute while others wait."""
    if hasattr(config, "workerinput"):
        files = (list(tests) for _, tests in itertools.groupby(items, lambda item: item.path))
        places = {test: n / len(tests) for tests in files for n, test in enumerate(tests)}
        items.sort(key=places.get)


def pytest_terminal_summary(terminalreporter):
    for report in _forbidden_skips(terminalreporter):
        terminalreporter.write_line(f"must not be skipped here: {report.nodeid}", red=True)


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if reporter and _forbidden_skips(reporter):
        session.exitstatus = 1


def _forbidden_skips(reporter):
    """Where every part has been installed, only the want of a GPU excuses a test."""
    skipped = reporter.stats.get("skipped", []) if os.environ.get("TEST_NO_SKIPS") else []
    return [report for report in skipped if "needs a GPU" not in str(report.longrepr)]
