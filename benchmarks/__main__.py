import contextlib
import importlib
import os
import runpy
import sys
import tempfile
from pathlib import Path

from tests.support import GUARD

GROUPS = (
    "batches",
    "choosing",
    "dependencies",
    "gate",
    "hedging",
    "images",
    "keeping",
    "logs",
    "machines",
    "runs",
    "searching",
    "sessions",
    "transfers",
    "watching",
    "wheels",
)


def main():
    runpy.run_path(str(GUARD / "sitecustomize.py"))
    print("| Measure | podguard | Baseline | Result | Target | Met |\n|---|---|---|---|---|---|")
    missed = 0
    for name in sys.argv[1:] or GROUPS:
        group = importlib.import_module(f"benchmarks.{name}")
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(PODGUARD_HOME=f"{folder}/state", DOCKER_HOST="")
            Path(folder, "project").mkdir()
            with contextlib.chdir(Path(folder, "project")):
                for *cells, met in group.measure():
                    print("|", " | ".join([*cells, "yes" if met else "NO"]), "|", flush=True)
                    missed += not met
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
