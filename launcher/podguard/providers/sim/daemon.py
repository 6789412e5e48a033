"""The simulator behind `--provider sim`: started on demand, gone once nothing needs it."""

from __future__ import annotations

import contextlib
import hashlib
import signal
import sys
import time
from pathlib import Path

from podguard_entrypoint import storage
from podguard_entrypoint.errors import UsageError

from ...model.offer import Endpoint
from ...system import home, locks, processes
from ..errors import OutageError

_IDLE = 5.0
_START_UP = 60


def ensure_running(scenario: str) -> tuple[Endpoint, str]:
    """Return where this scenario's simulator answers, as any provider's settings, and its key."""
    folder = _folder(scenario)
    address = folder / "address.json"
    with locks.held(folder / "start.lock"):
        if not (locks.is_held(folder / "running.lock") and address.exists()):
            address.unlink(missing_ok=True)
            (folder / "scenario.toml").write_text(scenario, "utf-8")
            process = processes.spawn(__name__, str(folder), log=folder / "log")
            deadline = time.monotonic() + _START_UP
            while not address.exists():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise OutageError(f"the simulator did not start; see {folder / 'log'}")
                time.sleep(0.02)
        address.touch()
        found = storage.load(str(address))
    return Endpoint(found["provider"], found["url"], found["proxy"]), found["key"]


def keep_running_for(user: object, scenario: str) -> None:
    """Keep the simulator while an object lives. A plan may call nothing for minutes."""
    locks.share_with(user, _folder(scenario) / "users.lock")


def main(folder: Path) -> None:
    from ...model import run_files
    from .scenario import parse
    from .server import Simulator
    from .world import ACCOUNT_KEY

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    content = (folder / "scenario.toml").read_text("utf-8")
    scenario, address = parse(content), folder / "address.json"
    with locks.held(folder / "running.lock"), Simulator(scenario) as simulator:
        settings = {"url": simulator.url, "proxy": simulator.proxy_url, "key": ACCOUNT_KEY}
        storage.save(str(address), settings | {"provider": scenario.provider})
        ours, had_runs = Endpoint("sim", scenario=content), False
        while address.exists():
            with locks.held(folder / "start.lock"):
                has_runs = any(run.plan.endpoint == ours for run in run_files.load())
                has_runs = has_runs or (had_runs and _is_between_jobs(ours))
                if had_runs and not has_runs:
                    with simulator.world.lock:
                        simulator.world.rearm()
                had_runs = has_runs
                if locks.is_shared(folder / "users.lock"):
                    simulator.last_request = time.time()
                last_use = max(simulator.last_request, address.stat().st_mtime)
                if time.time() - last_use > _IDLE and not (has_runs or simulator.world.living):
                    address.unlink()
            time.sleep(0.2)


def _folder(scenario: str) -> Path:
    return home.folder("sim", hashlib.sha256(scenario.encode()).hexdigest()[:12])


def _is_between_jobs(endpoint: Endpoint) -> bool:
    from ...model.run import RunState
    from ...model.store import Store

    with contextlib.suppress(UsageError):
        batches = Store().unfinished_batches()
        return any(b.endpoint == endpoint and b.state is RunState.ACTIVE for b in batches)
    return False


if __name__ == "__main__":
    main(Path(sys.argv[1]))
