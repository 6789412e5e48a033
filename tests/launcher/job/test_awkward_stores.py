"""What people have seen RunPod's S3 and other stores do, in front of a real S3 server."""

import os
from pathlib import Path

import pytest

from podguard_entrypoint.files.access import Access
from podguard_entrypoint.files.local import entry_at
from podguard_entrypoint.files.s3 import S3Client
from tests.support import buckets, write
from tests.support.plans import dry_run, refusal
from tests.support.rentals import run_job

pytestmark = pytest.mark.heavy
LARGE = 17 << 20


def client(bucket, timeout=30, **options):
    access = Access(buckets.KEY, buckets.SECRET, endpoint=bucket.gateway.url)
    return S3Client(access, timeout, **options)


def refuse_head(method, _):
    return "refused" if method == "HEAD" else None


def is_a_completion(method, path):
    return method == "POST" and "uploadId" in path


def send_in_parts(store, content, url):
    write({"file": content})
    (error,) = store.upload([(entry_at("file", ""), url)], lambda _: None, in_parts_from=1)
    return error


def test_a_run_needs_no_head(cloud, bucket):
    cloud()
    bucket.write({"in": (content := os.urandom(LARGE))})
    bucket.gateway.fault = refuse_head
    options = (f"--input=in={bucket.url}/in", "--output", bucket.url)
    done = run_job("import shutil; shutil.copy('in', 'out')", *options)
    assert bucket.results(done.report["id"]) == {"out": content}, done.stderr
    assert "Nothing can be" not in done.stderr


def test_without_head_a_longer_name_is_not_taken_for_the_object(bucket):
    bucket.write({"ab": "1"})
    bucket.gateway.fault = refuse_head
    assert client(bucket).find(f"{bucket.url}/a") is None


def test_a_range_is_not_held_to_the_checksum_of_the_whole(bucket):
    bucket.write({"a": (content := os.urandom(LARGE))})
    store = client(bucket)
    list(store.download([(store.find(f"{bucket.url}/a"), "a")], lambda _: None))
    assert Path("a").read_bytes() == content


def test_an_upload_that_is_completed_late_is_neither_aborted_nor_taken_for_the_old_one(bucket):
    bucket.write({"a": "old"})
    bucket.gateway.fault = lambda *call: "late" if is_a_completion(*call) else refuse_head(*call)
    store = client(bucket, 10, on_wait=bucket.gateway.may_go_on.set)
    assert send_in_parts(store, "new", f"{bucket.url}/a") is None
    assert (bucket.read("a"), bucket.gateway.paths("DELETE")) == (b"new", [])


def test_a_large_copy_that_is_made_late_is_waited_for(bucket):
    bucket.write({"a": (content := os.urandom(LARGE))})
    bucket.gateway.fault = lambda method, _: "late" if method == "PUT" else None
    store = client(bucket, 10, on_wait=bucket.gateway.may_go_on.set)
    assert list(store.copy([(f"{bucket.url}/a", f"{bucket.url}/b", LARGE)])) == [None]
    assert bucket.read("b") == content


def test_an_upload_that_is_never_completed_is_given_up(bucket):
    bucket.gateway.fault = lambda *call: "late" if is_a_completion(*call) else None
    assert send_in_parts(client(bucket, 2), "new", f"{bucket.url}/a") is not None
    assert (bucket.names(), bool(bucket.gateway.paths("DELETE"))) == ([], True)


def test_a_store_that_takes_nothing_in_parts_is_found_before_renting(cloud, bucket):
    cloud()
    write({"job.py": ""})
    bucket.gateway.fault = lambda *call: "refused" if is_a_completion(*call) else None
    assert "cannot be written and read back" in refusal("job.py", "--output", bucket.url)
    assert bucket.names() == []


def test_a_store_that_copies_nothing_gets_a_warning(cloud, bucket):
    cloud()
    write({"job.py": ""})
    faults = iter([None, "refused"])
    bucket.gateway.fault = lambda method, path: (
        next(faults) if method == "PUT" and path.endswith("-copy") else None
    )
    assert "Nothing can be copied" in dry_run("job.py", "--output", bucket.url).warnings[0]
    assert bucket.names() == []
