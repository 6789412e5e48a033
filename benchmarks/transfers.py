"""Results on their way home over a long line, and on their way to a bucket."""

import hashlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

from podguard.model.store import Store
from podguard.pods import channel
from podguard_entrypoint.protocol.wire import MAX_PIECE
from tests.support import buckets, write
from tests.support.rentals import PODGUARD, supervise_here

from .lines import long_line
from .measuring import Cost, Row, side_by_side
from .runs import cloud, peak_memory

WRITES = """\
import hashlib, os
digest, block = hashlib.sha256(), os.urandom(10**6)
with open("result", "wb") as file:
    for number in range({megabytes}):
        block = block[1:] + block[:1]
        digest.update(block), file.write(block)
    file.flush(), os.fsync(file.fileno())
    print(digest.hexdigest(), flush=True)
    os._exit(0)
"""
LIBRARY_ALONE = """\
import sys, botocore.session, s3transfer.manager
with s3transfer.manager.TransferManager(botocore.session.Session().create_client("s3")) as manager:
    manager.upload("result", "work", sys.argv[1]).result()
"""


def measure():
    yield home_over_a_long_line()
    yield to_a_bucket()


def home_over_a_long_line(megabytes=300):
    def collect():
        with cloud(), long_line(os.environ["PODGUARD_RUNPOD_PROXY_URL"]) as url:
            os.environ["PODGUARD_RUNPOD_PROXY_URL"] = url
            assert supervise_here(WRITES.format(megabytes=megabytes)).exit_code == 0
            seconds = _collecting("id")
        assert Path("outputs/id/result").stat().st_size == megabytes * 10**6
        shutil.rmtree("outputs")
        return seconds

    several = collect()
    with (
        mock.patch.object(channel.Channel, "pieces_at_once", lambda _: 1),
        mock.patch.object(channel, "_LARGEST_PIECE", MAX_PIECE),
    ):
        one = collect()
    return Row(
        f"{megabytes} MB home, at 100 ms and 5 MB/s a connection; against one piece in flight",
        f"{several:.1f} s",
        f"{one:.1f} s",
        f"{one / several:.1f} times as fast",
        "at least 5",
        one / several >= 5,
    )


def to_a_bucket():
    peaks = {}
    write({"job.py": WRITES.format(megabytes=2000)})
    with buckets.s3_server() as port, cloud() as world:
        os.environ.update(buckets.settings_for(f"http://127.0.0.1:{port}"))
        folder = buckets.Folder(port)

        def ours():
            command = [*PODGUARD, "run", "job.py", "--output", folder.url]
            process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
            while process.poll() is None:
                time.sleep(0.25)
                for name, mib in peak_memory(process.pid, world):
                    peaks[name] = max(peaks.get(name, 0), mib)
            run_id, digest = Store().all()[-1].id, hashlib.sha256()
            for block in folder.stream(f"{run_id}/result"):
                digest.update(block)
            assert digest.hexdigest() == process.communicate()[0].decode().strip()
            folder.delete(f"{run_id}/result")
            return Cost(_collecting(run_id), 0)

        def alone():
            subprocess.run([sys.executable, "job.py"], check=True, capture_output=True)
            began = time.monotonic()
            subprocess.run([sys.executable, "-c", LIBRARY_ALONE, f"{folder.prefix}/a"], check=True)
            seconds = time.monotonic() - began
            os.unlink("result"), folder.delete("a")
            return Cost(seconds, 0)

        with_podguard, library = side_by_side(ours, alone, times=3)
    home, pod = peaks["podguard run"] + peaks["supervisor"], peaks["agent"] + peaks["transfer"]
    share = library.seconds / with_podguard.seconds
    return Row(
        "A 2 GB result to a bucket; against s3transfer alone",
        f"{with_podguard.seconds:.1f} s",
        f"{library.seconds:.1f} s",
        f"{share:.2f} of its speed; {home:.0f} MiB at home, {pod:.0f} MiB in the pod",
        "at least 0.7, under 200 MiB each",
        share >= 0.7 and max(home, pod) < 200,
    )


def _collecting(run_id):
    """Return the seconds from the job's end until its results were verified."""
    times = {notice.event: notice.time for _, notice in Store().notices(run_id)}
    return times["collected"] - times["job-ended"]
