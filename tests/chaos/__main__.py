import argparse
import multiprocessing
import os
import runpy
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.support import GUARD
from tests.support.buckets import s3_server
from tests.support.rentals import share_compiled_code

from .seeds import draw, play


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos")
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument(
        "--step", type=int, default=1, help="5 plays SSH hosts from 1, batches from 3"
    )
    parser.add_argument("--jobs", type=int, default=4 * (os.cpu_count() or 1))
    options = parser.parse_args()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ["PYTHONPATH"] = str(GUARD)
    runpy.run_path(str(GUARD / "sitecustomize.py"))
    seeds = range(options.first, options.first + options.count * options.step, options.step)
    began, totals = time.monotonic(), Counter()
    spawning = multiprocessing.get_context("spawn")
    with (
        s3_server() as s3,
        ProcessPoolExecutor(options.jobs, spawning, share_compiled_code) as pool,
    ):
        for seed, (complaints, figures) in zip(
            seeds, pool.map(partial(play, s3=s3), seeds), strict=True
        ):
            totals.update(
                figures, schedules=1, failed=bool(complaints), must_finish=draw(seed).must_finish
            )
            if totals["schedules"] % 100 == 0:
                print(f"{totals['schedules']} played, {totals['failed']} failed", flush=True)
            if complaints:
                print(f"seed {seed}: {'; '.join(complaints)}\n  {draw(seed)}", flush=True)
    print(
        ", ".join(f"{name} {count}" for name, count in totals.items()),
        f"in {time.monotonic() - began:.0f} s",
    )
    sys.exit(bool(totals["failed"]))


if __name__ == "__main__":
    main()
