"""Choosing the files of a large checkout."""

import statistics
import time
from pathlib import Path

from podguard.job import selection
from tests.support import git, write

from .measuring import Cost, at_most

FILES = 100_000


def measure():
    write({f"src/{n // 2500}/{n // 50}/{n}.py": str(n) for n in range(FILES - 1)})
    write({".gitignore": "*.log\n__pycache__/\n/data/\n", "data/big": "", "src/0/a.log": ""})
    git("init"), git("add", "."), git("-c", "gc.auto=0", "commit", "--quiet", "-m", "all")
    time.sleep(1)
    git("status")  # or it would read the files that are as new as its index, at every turn

    def ours():
        assert len(selection.select(Path.cwd(), ()).files) == FILES

    turns = [(timed(ours), timed(lambda: git("status"))) for _ in range(9)]
    costs = (Cost(statistics.median(each), 0) for each in zip(*turns, strict=True))
    yield at_most("Choose 100,000 committed files; against `git status`", *costs, 3)


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
