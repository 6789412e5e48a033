"""--input: files that a pod fetches from a real S3 server, and what is proved before renting."""

import json
import os
import sys
import threading
from pathlib import Path

import pytest

from podguard.job.buckets import library
from podguard.job.buckets.keys import find
from podguard.model.offer import Endpoint
from podguard.model.plan import BucketKeys
from podguard.planning.buckets import refuse_out_of_reach
from podguard.providers.sim.scenario import GpuSpec, HostSpec, Volume
from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.files import inputs
from podguard_entrypoint.files.access import Access, BucketError, Object
from podguard_entrypoint.files.s3 import S3Client
from podguard_entrypoint.protocol.buckets import InputSource
from tests.support import buckets, eventually, parts, run, write
from tests.support.plans import dry_run, refusal
from tests.support.rentals import (
    A40,
    attempts,
    only_pod,
    podguard,
    results,
    run_job,
    said,
    supervise_here,
)

pytestmark = pytest.mark.heavy
LISTS = """\
import json, pathlib
files = (p for p in pathlib.Path().rglob("*") if p.is_file() and p.name != "job.py")
print(json.dumps({str(path): path.read_text("utf-8") for path in files}))
"""


def seen(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def fetched(bucket):
    """Return the objects that were read since the last call, without the launcher's samples."""
    paths = bucket.gateway.paths("GET")
    bucket.gateway.calls.clear()
    return [path.rpartition("/")[2] for path in paths if bucket.prefix in path]


@pytest.mark.parametrize("provider", ["runpod", "vast"])
def test_objects_and_folders_arrive_in_the_pod_and_are_no_results(cloud, bucket, provider):
    cloud(provider=provider)
    bucket.write({"set/a": "1", "set/sub/b c+é=.txt": "2", "set/empty": "", "set2/x": "", "w": "3"})
    given = (f"data={bucket.url}/set", f"m/w.bin={bucket.url}/w", f"into/={bucket.url}/w")
    done = run_job(LISTS + "open('out', 'w')", *(f"--input={each}" for each in given))
    in_data = {"data/a": "1", "data/sub/b c+é=.txt": "2", "data/empty": ""}
    assert seen(done) == in_data | {"m/w.bin": "3", "into/w": "3"}
    assert results() == {"out": b""}
    assert "Those of AWS_ACCESS_KEY_ID go to the pod" in done.stderr


def test_a_large_object_arrives_whole_although_transfers_are_cut(cloud, bucket):
    cloud()
    content, faults = (
        os.urandom(40_000_000),
        iter([None, "cut", "error", None, "cut", "unanswered"]),
    )
    bucket.write({"large": content})
    bucket.gateway.fault = lambda *call: (
        next(faults, None) if call == ("GET", f"/work/{bucket.prefix}/large") else None
    )
    done = run_job("import shutil; shutil.copy('in', 'out')", "--input", f"in={bucket.url}/large")
    assert results() == {"out": content}, done.stderr


def test_the_bucket_takes_the_place_of_the_projects_copy_but_not_of_its_other_files(cloud, bucket):
    cloud()
    bucket.write({"a": "bucket"})
    write({"data/a": os.urandom(1000), "data/loader.txt": "code", "job.py": ""})
    option = f"--input=data={bucket.url}"
    assert dry_run("job.py", option).upload_bytes == 4
    assert seen(run_job(LISTS, option)) == {"data/a": "bucket", "data/loader.txt": "code"}


def test_setup_runs_beside_the_fetch_unless_it_may_read_the_inputs(cloud, bucket):
    cloud()
    bucket.write({"empty": ""})  # of which the launcher reads no sample
    has_begun, option = Path("../begun").absolute(), f"--input=data={bucket.url}"

    def wait_for_setup(method, path):
        if (method, path[-6:]) == ("GET", "/empty"):
            eventually(has_begun.exists)

    bucket.gateway.fault = wait_for_setup
    assert seen(run_job(LISTS, option, "--setup", f"touch {has_begun}")) == {"data/empty": ""}
    bucket.gateway.fault = lambda *_: threading.Event().wait(0.3) or None
    assert "copy" in seen(run_job(LISTS, option, "--setup", "cp data/empty copy"))


def test_a_kept_pod_fetches_only_what_differs(cloud, bucket):
    simulator = cloud()
    bucket.write({f"set/{name}": name for name in ("a", "changed", "gone", "same", "spoilt", "z")})
    options = (f"--input=data={bucket.url}/set/", "--keep", "10m")
    spoils = "open('data/spoilt', 'w').write('x'), open('data/cache', 'w').write('of the old set')"
    assert run_job(spoils, *options, "--setup", "true").returncode == 0
    bucket.write({"set/changed": "anew"})
    bucket.delete("set/gone")
    fetched(bucket)
    second = seen(run_job(LISTS, *options, "--setup", "echo another"))
    assert second == {f"data/{n}": n for n in ("a", "same", "spoilt", "z")} | {
        "data/changed": "anew"
    }
    assert sorted(fetched(bucket)) == ["a", "changed", "spoilt", "z"]  # with the two samples
    assert seen(run_job(LISTS)) == {}
    assert only_pod(simulator).state == "deleted"


def test_a_setup_that_reads_the_inputs_runs_again_on_a_kept_pod_only_if_they_change(cloud, bucket):
    cloud()
    options = (f"--input=in={bucket.url}/in", "--setup", "cp in prepared")
    bucket.write({"in": "1"})
    run_job("", *options, "--keep", "10m")
    assert "Its setup still holds" in run_job("", *options, "--keep", "10m").stderr
    bucket.write({"in": "2"})
    assert seen(run_job(LISTS, *options)) == {"in": "2", "prepared": "2"}


def test_the_next_pod_on_a_network_volume_finds_the_inputs_there(cloud, bucket):
    simulator = cloud(volumes=(Volume("v"),))
    bucket.write({"a": "1", "b": "2", "c": "3"})
    source = "import os, time\nopen('data/a', 'a').write('+'), open('on', 'w')\n"
    source += "time.sleep(600 * (os.environ['PODGUARD_ATTEMPT'] == '1'))"

    def lose_the_first_pod():
        eventually(lambda: [*simulator.world.root.glob("volume-v/.podguard/*/job/on")])
        with simulator.world.lock:
            simulator.world.strike("pod-lost", only_pod(simulator))

    threading.Thread(target=lose_the_first_pod).start()
    conclusion = supervise_here(source, f"--input=data={bucket.url}", "--volume=v", "--restartable")
    assert (conclusion.exit_code, fetched(bucket).count("b"), results()) == (
        0,
        1,
        {"on": b"", "data/a": b"1++"},
    )


def test_a_public_bucket_needs_no_keys(cloud, bucket, monkeypatch):
    cloud()
    public = buckets.Folder(bucket.port, buckets.PUBLIC)
    public.write({"a": "1"})
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert seen(run_job(LISTS, f"--input=.={public.url}")) == {"a": "1"}
    assert "podguard used no AWS keys" in refusal("job.py", f"--input=data={bucket.url}")


def test_a_host_that_cannot_reach_the_bucket_is_replaced(cloud, bucket):
    cloud(gpus=(GpuSpec(A40, 0.4, hosts=(HostSpec(fault="no-network"), HostSpec())),))
    bucket.write({"a": "1"})
    assert supervise_here("open('a')", f"--input=a={bucket.url}/a", bucket=2).exit_code == 0, said()
    assert attempts("reason") == ["poor-host", "finished"]


def test_a_host_that_fetches_slowly_is_replaced(cloud, bucket):
    cloud(gpus=(GpuSpec(A40, 0.4, hosts=(HostSpec(fault="slow-network"), HostSpec())),))
    bucket.write({"a": bytes(15_000_000)})
    assert supervise_here("", f"--input=a={bucket.url}/a", bucket=8).exit_code == 0, said()
    assert attempts("reason") == ["poor-host", "finished"]
    assert "less than --min-download" in said()


def test_an_input_that_has_gone_since_the_plan_ends_the_run_on_its_first_pod(cloud, bucket):
    simulator = cloud()
    bucket.write({"a": "1"})
    bucket.gateway.fault = lambda *_: "refused" if simulator.world.pods else None
    conclusion = supervise_here("", f"--input=data={bucket.url}", bucket=2)
    assert (conclusion.outcome, attempts("reason")) == ("setup-failed", ["setup-failed"])
    assert conclusion.message == "The inputs cannot be fetched: Not now (AccessDenied)."


def test_an_input_is_not_written_through_a_link_that_leads_out(cloud, bucket, tmp_path):
    cloud()
    bucket.write({"a": ""})
    (tmp_path / "outside").mkdir()
    made = tmp_path / "made"

    def wait_for_the_link(method, path):
        if (method, path[-2:]) == ("GET", "/a"):
            eventually(made.exists)

    bucket.gateway.fault = wait_for_the_link
    setup = f"ln -s {tmp_path}/outside da''ta && touch {made}"
    done = run_job("", f"--input=data={bucket.url}/", "--setup", setup, "--max-attempts=1")
    assert "'data/a' leads outside its folder" in done.stderr
    assert not [*(tmp_path / "outside").iterdir()]


@pytest.mark.parametrize(
    ("option", "env", "words"),
    [
        ("--input=a={url}/missing", {}, "there is no such object or folder"),
        ("--input=a=s3://no-such-bucket/a", {}, "(NoSuchBucket)"),
        ("--input=a={url}/a", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "(SignatureDoesNotMatch)"),
        ("--input=a={url}/a", {"AWS_ACCESS_KEY_ID": "unknown"}, "keys of AWS_ACCESS_KEY_ID at"),
        ("--input=a={url}/a", {"AWS_ENDPOINT_URL": "http://127.0.0.1:9"}, "Could not connect"),
        ("--input=a={url}/a", {"AWS_ENDPOINT_URL": "localhost:9000"}, "Invalid endpoint"),
        ("--input=a={url}/a", {"AWS_ENDPOINT_URL": "http://local host"}, "Invalid endpoint"),
        ("--input=a={url}/a", {"AWS_PROFILE": "nobody"}, "(nobody) could not be found"),
        ("--input=a={url}/a", {"AWS_SECRET_ACCESS_KEY": "a\nb"}, "characters that no key has"),
        ("--input=a={url}/a", {"AWS_ACCESS_KEY_ID": f'"{buckets.KEY}"'}, "are in quotes"),
        ("--output={url}", {"AWS_ENDPOINT_URL": "http://127.0.0.1:9/work/"}, "leave /work out"),
        ("--output=s3://wrok/runs", {}, "(NoSuchBucket)"),
        ("--input=a={url}/*", {}, "no pattern"),
        ("--input=a=gs://b/a", {}, "not gs://"),
        ("--input=a=https://example.invalid/a", {}, "--setup can download"),
        ("--input=a=s3://key:hidden@b/a", {}, "'s3://...@b/a'"),
        ("--input={url}/a=b", {}, "takes PATH=URL"),
        ("--input=../a={url}/a", {}, "inside the job's folder"),
        ("--input=/data={url}/a", {}, "inside the job's folder"),
        ("--input=job.py/a={url}/a", {}, "job.py is in the way"),
        ("--input=a={url}/a --input=.={url}", {}, "both give a"),
        ("--input=a={url}/a --input=a/b={url}/a", {}, "makes a a file"),
        ("--input=c={url} --checkpoint-dir=c", {}, "lies in --checkpoint-dir"),
        (
            "--output={url}",
            buckets.settings_for("", buckets.READER, buckets.READERS_SECRET),
            "cannot be written",
        ),
        ("--output=s3://no/../such", {}, "'..'"),
        ("--output=r2://b/a", {}, "not r2://"),
        ("--output=s3:/b", {}, "takes s3://BUCKET/PATH"),
        ("--report={url}/r", {}, "takes a path"),
    ],
)
def test_what_cannot_work_gets_one_line_and_nothing_is_rented(cloud, bucket, option, env, words):
    simulator = cloud()
    bucket.write({"a": "1"})
    write({"job.py": ""})
    options = option.format(url=bucket.url).split()
    done = podguard("run", "job.py", *options, env={k: v for k, v in env.items() if v})
    assert (done.returncode, done.stderr.count("\n"), simulator.world.pods) == (2, 1, {}), (
        done.stderr
    )
    assert words in done.stderr


def test_a_store_on_this_machine_is_refused_for_pods_elsewhere(bucket):
    keys = BucketKeys(Access(endpoint=bucket.gateway.url))
    with pytest.raises(UsageError, match="no pod can reach it"):
        refuse_out_of_reach(keys, [Endpoint("runpod", "https://api.example.invalid")])


@pytest.mark.parametrize(
    "names", [["../x"], ["a/../../x"], ["a/.."], ["a", "a/b"], ["a/b", "a//b"], ["x" * 300]]
)
def test_objects_whose_names_cannot_be_files_in_the_folder_are_refused(names):
    class Listing:
        def objects(self, folder):
            return [Object(folder + name, 1, "") for name in names]

    with pytest.raises(BucketError):
        inputs.files_of(Listing(), InputSource("data", "s3://b/p/", True))


def test_the_disk_and_the_limits_grow_with_the_inputs(cloud, bucket, monkeypatch):
    cloud()
    bucket.write({"a": "1"})
    write({"job.py": ""})
    option, small = f"--input=data={bucket.url}", dry_run("job.py")
    listed = S3Client.objects
    monkeypatch.setattr(
        S3Client, "objects", lambda *a: [o._replace(size=9 * 10**10) for o in listed(*a)]
    )
    large = dry_run("job.py", option)
    assert (large.disk_gb - small.disk_gb, large.inputs[0]["bytes"]) == (90, 9 * 10**10)
    assert large.worst_case_usd > small.worst_case_usd + 5 * 5 * 0.44
    assert "--disk 60 is too small" in refusal("job.py", option, "--disk=60")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_profile_gives_keys_and_endpoint_also_as_windows_saves_it(
    cloud, bucket, monkeypatch, encoding
):
    cloud()
    bucket.write({"a": "1"})
    for name in buckets.settings_for(""):
        monkeypatch.delenv(name)
    files = {
        "config": f"[profile work]\nendpoint_url = {bucket.gateway.url}/\nregion = auto\n",
        "credentials": f"[work]\naws_access_key_id={buckets.KEY}\n"
        f"aws_secret_access_key = {buckets.SECRET} \n",
    }
    write(
        {n: t.replace("\n", "\r\n").encode(encoding) for n, t in files.items()},
        Path.home() / ".aws",
    )
    monkeypatch.setenv("AWS_PROFILE", "work")
    write({"job.py": "", "podguard.toml": f"[input]\ndata = '{bucket.url}'"})
    assert "Those of profile work go to the pod" in dry_run("job.py").text


@pytest.mark.parametrize(
    ("more", "endpoint"),
    [("", "https://s3.invalid"), ("ignore_configured_endpoint_urls = true\n", None)],
)
def test_a_profiles_services_and_addressing_style_hold(more, endpoint):
    profile = f"[default]\n{more}services = own\ns3 =\n  addressing_style = path\n"
    services = "[services own]\ns3 =\n  endpoint_url = https://s3.invalid\n"
    write({"config": profile + services}, Path.home() / ".aws")
    found = find().access
    assert (found.endpoint, found.addressing_style) == (endpoint, "path")


def test_the_settings_file_takes_names_with_dots_and_a_flag_says_what_it_replaces(cloud, bucket):
    cloud()
    bucket.write({"a": "1"})
    write({"job.py": "", "podguard.toml": f"[input]\nmodel.v1.pt = '{bucket.url}/a'"})
    plain = podguard("run", "job.py", "--dry-run")
    assert ("model.v1.pt" in plain.stdout + plain.stderr, "replaces" in plain.stderr) == (
        True,
        False,
    )
    other = podguard("run", "job.py", "--dry-run", f"--input=b={bucket.url}/a")
    assert (
        "replaces all that podguard.toml gives it, also model.v1.pt." in other.stdout + other.stderr
    )


def test_the_packed_library_needs_nothing_else(bucket, tmp_path):
    library.pack(tmp_path / "library.tar.gz")
    run("tar", "xf", tmp_path / "library.tar.gz")
    assert (tmp_path / "library.tar.gz").stat().st_size < 3_000_000
    assert _round_trip([sys.executable, "-S"], Path.cwd(), bucket) == "1\n"


def test_a_python_that_is_too_old_for_it_gets_the_library_from_pip(bucket, index):
    index.folders = [parts.part("old-s3-wheels")]
    python = parts.part("python-oldest/bin/python")
    source = (
        "from podguard_entrypoint.agent.buckets import library\n"
        f"print(library.provide(library.BucketOrder({{}}, 'l', {library.oldest_python()}, 1), '.'))"
    )
    done = run(python, "-c", source)
    assert _round_trip([python], done.stdout.strip(), bucket) == "1\n", done.stderr


def _round_trip(python, folder, bucket):
    source = f"""\
import sys; sys.path.insert(0, {str(folder)!r})
from podguard_entrypoint.files import access, local, s3
keys = {buckets.KEY!r}, {buckets.SECRET!r}
store = s3.S3Client(access.Access(*keys, endpoint={bucket.gateway.url!r}), 30)
open("up", "wb").write(b"1".ljust(20_000_000))
assert list(store.upload([(local.entry_at("up", ""), "{bucket.url}/a")], bool)) == [None]
list(store.download([(store.find("{bucket.url}/a"), "down")], bool))
print(open("down").read().strip())"""
    done = run(*python, "-c", source)
    return done.stdout or done.stderr


def test_the_projects_files_among_an_input_are_pointed_out(cloud, bucket):
    cloud()
    bucket.write({"set/a.txt": "1"})
    write({"data/.gitkeep": "", "data/a.txt": "replaced"})
    arguments = (f"--input=data={bucket.url}/set", "--", "true")
    assert dry_run(*arguments).warnings == []
    write({"data/sample.txt": ""})
    assert "data/sample.txt will lie among the files of --input" in dry_run(*arguments).warnings[0]
