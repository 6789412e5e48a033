"""What users type and save: it is read as they mean it, or refused in one line."""

import json
import resource
import subprocess
from pathlib import Path

import pytest

from podguard import data
from podguard.model.offer import Offer
from podguard.model.store import Store
from podguard.planning import gpu_names
from podguard.system import text
from podguard_entrypoint.gate.tables import gpus
from tests.support import run, write
from tests.support.plans import quote_for
from tests.support.rentals import PODGUARD, podguard, run_job


@pytest.mark.parametrize(
    ("files", "arguments", "words"),
    [
        ({}, "job.py", "pods:write"),
        ({}, "absent.py", "no such file"),
        ({}, "", "name a script"),
        ({}, "job.py --gpu 4900", "did you mean RTX 4090"),
        ({}, "job.py --gpu rtx-6000", "ambiguous"),
        ({}, "job.py --timeout 5", "90s, 20m or 2h"),
        ({}, "job.py --budget nan", "positive number"),
        ({}, "job.py --epochs 3", "after --"),
        ({}, "job.py extra", "after --"),
        ({}, "job.py --include absent", "no such file"),
        ({}, "job.py --env UNSET_HERE", "no such variable"),
        ({}, "job.py --output job.py", "cannot make a folder"),
        *(
            ({}, f"job.py {option} {path}", "path of its own")
            for option in ("--checkpoint-dir", "--cache")
            for path in (".", "..", "a/..", "/", "~", "/root", "/tmp", "/workspace", "/usr/lib/x")
        ),
        ({}, "job.py --cache data/*", "without a pattern"),
        ({}, "job.py --cache s3://b/data", "not the URL"),
        (
            {},
            "job.py --cache data --cache ./data/raw",
            "--cache data and --cache ./data/raw overlap",
        ),
        ({}, "job.py --cache out --checkpoint-dir out/ck", "overlap"),
        ({}, "job.py --cache ~/data --checkpoint-dir /root/data", "overlap"),
        ({}, "job.py --cache out/tmp --collect out", "overlap"),
        ({"src/a.py": ""}, "src/a.py --checkpoint-dir src", "holds the job's own script"),
        ({}, "job.py --resume-args=--resume", "goes with --checkpoint-dir"),
        ({}, "job.py --gpu !v100", "cannot read '!v100'"),
        ({}, "job.py --gpu not-v100", "not-v100"),
        ({}, "job.py --gpu h100:8,a100:4", "the same count"),
        ({}, "job.py --gpu h100:8 --gpu-count 2", "disagree"),
        ({}, "job.py --output s3://bucket/x", "s3://bucket/x needs keys"),
        ({}, "job.py --checkpoint-dir gs://bucket/x", "not the URL"),
        ({"pyproject.toml": "[project]\ndependencies = 'torch'"}, "job.py", "project.dependencies"),
        ({"pyproject.toml": "project = 'demo'"}, "job.py", "project must be a table"),
        ({"pyproject.toml": "[[project]]"}, "job.py", "project must be a table"),
        ({"pyproject.toml": "tool = 1"}, "job.py", "tool"),
        ({"pyproject.toml": "", "uv.lock": "package = 1"}, "job.py", "uv.lock: package"),
        ({"podguard.toml": f"a = {'[' * 2000}{']' * 2000}"}, "job.py", "limit of 100 levels"),
        ({"podguard.toml": f"{'a.' * 2000}a = 1"}, "job.py", "limit of 100 levels"),
        ({"d/" * 101 + "f": ""}, "job.py", "limit of 100 folders"),
        ({"e": "A=1\n\nB='open\n"}, "job.py --env-file e", "line 3"),
        ({"podguard.toml": "gpu = "}, "job.py", "not valid TOML"),
        ({"podguard.toml": "max_prize = 1"}, "job.py", "did you mean max-price"),
        ({"pyproject.toml": "[tool.podguard]\ntimeout = 5"}, "job.py", "pyproject.toml: timeout"),
    ],
)
def test_bad_input_gets_one_line_and_exit_2(files, arguments, words):
    write({"job.py": "", **files})
    done = podguard("run", *arguments.split())
    assert done.returncode == 2, done.stderr
    assert done.stderr.count("\n") == 1
    assert words in done.stderr
    assert not Path("s3:").exists()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("H100:8", (("H100",), 8)),
        ("8x H100", (("H100",), 8)),
        ("8xH100", (("H100",), 8)),
        ("h100 x 8", (("h100",), 8)),
        ("a100-80gb:2,h100:2", (("a100-80gb", "h100"), 2)),
        ("any:4", ((), 4)),
        ("rtx 4090", (("rtx 4090",), None)),
        ("rtx4090", (("rtx4090",), None)),
        ("mi300x", (("mi300x",), None)),
    ],
)
def test_a_count_may_stand_beside_a_gpus_name(typed, meant):
    assert gpu_names.parse(typed) == meant


@pytest.mark.parametrize(
    ("typed", "offered", "vram"),
    [
        ("A100-80G", "NVIDIA A100 80GB PCIe", 80),
        ("A100 PCI-E", "NVIDIA A100 80GB PCIe", 80),
        ("Quadro RTX A6000", "NVIDIA RTX A6000", 48),
        ("rtx 6000 ada lovelace", "NVIDIA RTX 6000 Ada Generation", 48),
        *[(name, name, 24) for name in data.load("vast_gpus")["names"]],
    ],
)
def test_a_gpu_may_be_named_as_people_and_providers_do(typed, offered, vram):
    model = gpus.identify(offered)
    gpu_names.check(typed)
    assert gpu_names.is_named(Offer("", offered, model and model.arch, vram, 0), typed)


def test_the_pod_has_as_many_gpus_as_the_name_says(cloud):
    cloud()
    done = run_job("import os; os.system('nvidia-smi -L')", "--gpu", "A40:3")
    assert done.stdout.count("NVIDIA A40") == 3, done.stderr


@pytest.mark.slow
def test_explain_finds_one_line_in_a_log_that_is_larger_than_its_memory():
    def cap_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (100_000_000, 100_000_000))

    filler = "step 1000: the loss is 0.5\n" * 2_000_000
    write({"log": f"{filler}CUDA error: no kernel image is available for execution\n{filler}"})
    done = podguard("explain", "log", "--json", preexec_fn=cap_memory)
    assert json.loads(done.stdout)["blame"] == "gpu", done.stderr


def test_a_file_beyond_the_limit_is_refused():
    write({"job.py": "", "e": "#" * (text.MAX_BYTES + 1)})
    done = podguard("run", "job.py", "--env-file", "e")
    assert (done.returncode, done.stderr) == (2, "podguard: e is larger than the limit of 32 MB\n")


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (
            "a0: &a0 [x, x]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)),
            "limit of 50,000 values",
        ),
        (f"a: {'[' * 2000}{']' * 2000}", "limit of 100 levels"),
        ("kind: A\na: &a [[x]]\n? *a\n: 1", "not valid YAML"),
    ],
    ids=["aliases", "nesting", "a list as a key"],
)
def test_a_manifest_beyond_a_limit_is_refused(manifest, words):
    done = podguard("k8s", "-", input=manifest)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert words in done.stderr


def test_a_deleted_current_folder_gets_one_line():
    done = run("sh", "-c", 'mkdir gone; cd gone; rmdir ../gone; "$@" run -- true', "sh", *PODGUARD)
    message = "podguard: the current folder has been deleted; change to another\n"
    assert (done.returncode, done.stderr) == (2, message)


@pytest.mark.parametrize("command", ["ps --json", "recommend --gpu t4", "--help"])
def test_standard_output_on_a_full_disk_gets_one_line(command):
    with open("/dev/full", "w") as full:
        done = subprocess.run([*PODGUARD, *command.split()], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr.count(b"\n")) == (2, 1), done.stderr
    assert b"No space left" in done.stderr


def test_help_is_given_although_the_settings_have_a_mistake():
    write({"podguard.toml": "budgit = 3"})
    assert [podguard(name, "--help").returncode for name in ("run", "gpus")] == [0, 0]


def test_a_tilde_that_names_no_user_is_part_of_the_name(cloud):
    cloud()
    write({"job.py": ""})
    quote = quote_for(["job.py", "--output", "~results/a"], Store())
    assert quote.plan.results.folder == str(Path("~results/a").absolute())


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_text_opens_in_each_of_unicodes_encodings(encoding):
    write({"file": "A=ü\r\nB=2\r\n".encode(encoding)})
    assert text.read(Path("file")) == "A=ü\nB=2\n"


@pytest.mark.parametrize(
    ("start", "encoding"),
    [
        (bytes(5000), "utf-8"),  # truncated while it was open
        (b"\x02\0\0\0\0\0\0\x30", "utf-8"),  # as Docker's API frames it
        (b"hi\r\n", "utf-16-le"),  # appended to by PowerShell
        ("错误".encode("utf-16-le"), "utf-16-le"),
    ],
    ids=range(4),
)
def test_a_log_with_an_odd_start_is_still_read(start, encoding):
    write({"log": start + "one line\r\nthis is the last line of the log".encode(encoding)})
    assert b"".join(text.log_blocks(Path("log"))).endswith(
        b"one line\nthis is the last line of the log"
    )
