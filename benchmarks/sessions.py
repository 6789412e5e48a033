"""SSH over a long line, and a second run's data on a volume."""

import contextlib
import filecmp
import os
import statistics
import time
from pathlib import Path

from podguard.providers.sim.scenario import Volume
from tests.support import ssh, write
from tests.support.rentals import PODGUARD, count_traffic, podguard, run_job
from tests.support.terminals import Terminal

from .lines import DELAY, long_line
from .measuring import Row, once, side_by_side
from .runs import simulated

MEGABYTES = 100


def measure():
    with _dev_pod_on_a_long_line():
        yield echo()
        yield from copies()
    yield second_run_on_a_volume()


@contextlib.contextmanager
def _dev_pod_on_a_long_line():
    with simulated(), long_line(os.environ["PODGUARD_RUNPOD_PROXY_URL"]) as url:
        os.environ["PODGUARD_RUNPOD_PROXY_URL"] = url
        assert podguard("dev", "--detach", "--name", "it", "--cache", "copies").returncode == 0
        try:
            yield
        finally:
            podguard("cancel", "it")


def echo():
    delays = []
    with Terminal(*PODGUARD, "ssh", "it") as terminal:
        terminal.ask("mkdir copies")
        terminal.type("cat # now\n")
        terminal.expect("now\r\n")
        time.sleep(1)
        for key in "qwzxjkvyf" * 5:
            began = time.perf_counter()
            terminal.type(key)
            terminal.expect(key)
            delays.append(time.perf_counter() - began)
            time.sleep(0.03)
    trips = statistics.quantiles(delays, n=20)[-1] / DELAY
    return Row(
        "A key's echo through `podguard ssh`, 95th percentile; against the line's round trip",
        f"{trips * DELAY * 1000:.0f} ms",
        f"{DELAY * 1000:.0f} ms",
        f"{trips:.2f} round trips",
        "at most 2",
        trips <= 2,
    )


def copies():
    sent, fetched, config = Path("../sent"), Path("../fetched"), ssh.config()
    sent.write_bytes(os.urandom(MEGABYTES * 10**6))

    def copy(command, host, *, inwards):
        if inwards:
            podguard("exec", "it", "--", "rm", "-f", "copies/a")
            return once(*command, sent, f"{host}:copies/a")
        cost = once(*command, f"{host}:copies/a", fetched)
        assert filecmp.cmp(sent, fetched, shallow=False)
        fetched.unlink()
        return cost

    for inwards in (True, False):
        scp, cp = side_by_side(
            lambda way=inwards: copy(("scp", "-F", config), "it.podguard", inwards=way),
            lambda way=inwards: copy((*PODGUARD, "cp"), "it", inwards=way),
            times=3,
        )
        share = cp.seconds / scp.seconds
        yield Row(
            f"`scp` of {MEGABYTES} MB {'into' if inwards else 'out of'} a pod, on the long line;"
            " against `podguard cp`",
            f"{scp.seconds:.1f} s",
            f"{cp.seconds:.1f} s",
            f"{share:.2f} of its speed",
            "at least 0.5",
            share >= 0.5,
        )


def second_run_on_a_volume(files=10_000, size=100_000):
    for number in range(files):
        write({f"data/{number // 100}/{number}.bin": os.urandom(size)})
    job = "import glob, os; print(sum(map(os.path.getsize, glob.glob('data/*/*'))))"
    with simulated(volumes=(Volume("data"),)) as simulator:
        sent, totals = count_traffic(simulator), []
        for _ in range(2):
            done = run_job(job, "--volume", "data")
            assert int(done.stdout) == files * size, done.stderr
            totals.append(sum(sent))
            sent.clear()
    share = totals[1] / (files * size)
    return Row(
        f"All that a second run sends, with 1 GB in {files:,} files on a volume; against the first",
        f"{totals[1] / 1e6:.1f} MB",
        f"{totals[0] / 1e6:.0f} MB",
        f"{share:.2%} of the data",
        "under 1%",
        share < 0.01,
    )
