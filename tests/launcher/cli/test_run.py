"""`podguard run`, from the command line to a simulated pod and back."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import zipfile
from pathlib import Path

import pytest
import torch

from podguard.providers.sim.scenario import Fault, GpuSpec, HostSpec, ImageSpec, Volume
from podguard.providers.sim.world import ACCOUNT_KEY
from tests.support import ROOT, eventually, write
from tests.support.rentals import (
    A40,
    BLACKWELL,
    PODGUARD,
    podguard,
    podguard_json,
    results,
    run_job,
    start_job,
    supervisor_of,
)

OLD_TORCH = (ImageSpec(torch="2.4.1+cu124"),)
CHEAP_BLACKWELL = (GpuSpec(BLACKWELL, 0.39), GpuSpec("NVIDIA B200", 0.40), GpuSpec(A40, 0.44))


def test_the_story_and_that_a_lying_tag_costs_one_pod_ever(monkeypatch):
    monkeypatch.setenv("PODGUARD_SIM_SCENARIO", str(ROOT / "examples/lying-tag.toml"))
    shutil.copy(ROOT / "examples/train.py", ".")
    done = podguard("run", "train.py", "--gpu", "any", "--provider", "sim", "--report", "r.json")
    attempts = json.loads(Path("r.json").read_text())["attempts"]
    assert [(a["gpu"], a["blame"]) for a in attempts] == [(BLACKWELL, "gpu"), (A40, None)]
    assert done.returncode == 0
    assert "SIMULATED" in done.stderr
    assert "\x1b" not in done.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert losses[-1] < losses[0] / 2
    assert torch.load(next(Path("outputs").glob("*/checkpoints/model.pt")))["epoch"] == 8

    again = podguard_json("run", "train.py", "--provider", "sim", "--dry-run")
    assert (again["basis"], again["offers"][0]["gpu"]) == ("read", A40)


def test_an_honest_tag_wastes_no_pod(cloud):
    simulator = cloud(
        gpus=CHEAP_BLACKWELL, images=(ImageSpec(torch="2.4.1+cu124", require_cuda="12.4"),)
    )
    image = f"127.0.0.1:{simulator.server_port}/runpod/pytorch:2.4.1-py3.11-cuda12.4.1-devel"
    assert run_job("", "--image", image).returncode == 0
    requested = [pod.request["gpu"] for pod in simulator.world.pods.values()]
    assert requested == [{"id": A40, "count": 1, "minCudaVersion": "12.4"}]


def test_a_guess_never_overrules_a_named_gpu_but_a_gate_does(cloud):
    simulator = cloud(gpus=CHEAP_BLACKWELL, images=OLD_TORCH)
    options = (
        "--gpu",
        "b200",
        "--image",
        f"127.0.0.1:{simulator.server_port}/pytorch:2.4.1-cuda12.4",
    )
    first, second = run_job("", *options), run_job("", *options)
    assert first.returncode == 80
    assert "the gate will decide" in first.stderr
    assert second.returncode == 80
    assert "pip install torch==" in second.stderr
    assert len(simulator.world.pods) == 1


@pytest.mark.parametrize("provider", ["runpod", "vast"])
def test_a_failing_job_gives_its_own_code_after_one_pod(cloud, provider):
    simulator = cloud(provider=provider)
    done = run_job(
        "import os; print('out'); os.write(2, b'err\\n'); open('f', 'w').write('x'); exit(3)"
    )
    assert done.returncode == 3
    assert done.stdout == "out\n"
    assert "\nerr\n" in done.stderr
    assert (done.report["outcome"], done.report["job_exit_code"]) == ("failed", 3)
    assert (len(simulator.world.pods), results()) == (1, {"f": b"x"})


def test_arguments_variables_and_files_arrive_unchanged_and_secrets_do_not(cloud):
    simulator = cloud()
    awkward = ["a b", "", "$HOME", 'it\'s "x"', "line\nbreak", "héllo ✓", "--gpu", "--"]
    write(
        {
            ".env": f"\ufeffexport A='$x y'\r\nKEY={ACCOUNT_KEY}\r\n",
            "settings.yaml": f"key: {ACCOUNT_KEY}",
            "ünï code/data.txt": "",
        }
    )
    source = (
        "import json, os, sys; e = os.environ\n"
        "print(json.dumps([sys.argv[1:], e['A'], e['B'], e.get('KEY'), sorted(os.listdir()),"
        " e['PODGUARD_ATTEMPT'], e['HF_HOME'].endswith('volume/huggingface')]))"
    )
    done = run_job(source, "--env-file", ".env", "--env", "B=é\n'$", "--", *awkward)
    assert json.loads(done.stdout) == [
        awkward,
        "$x y",
        "é\n'$",
        None,
        ["job.py", "ünï code"],
        "1",
        True,
    ]
    assert "settings.yaml holds your account key" in done.stderr
    stored = b"".join(p.read_bytes() for p in Path("../state").rglob("*") if p.is_file())
    assert ACCOUNT_KEY.encode() not in stored
    assert "$x y" not in str([call.body for call in simulator.world.calls])


def test_results_are_what_the_job_created_or_changed(cloud):
    cloud()
    write({"kept": "same", "edited": "old"})
    source = """if 1:
        import os, time
        for name in ("deep/er/new", "edited", "__pycache__/x", "env/pyvenv.cfg", "gone", "empty"):
            os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
            with open(name, "w") as file: file.write("new" * (name != "empty"))
        os.symlink("deep", "latest")
        time.sleep(1.5)
        os.remove("gone")"""
    assert run_job(source, "--setup", "touch from-setup").returncode == 0
    assert results() == {"deep/er/new": b"new", "edited": b"new", "empty": b""}
    assert os.readlink(next(Path("outputs").glob("*/latest"))) == "deep"


def test_results_come_home_under_a_locale_that_cannot_spell_them(cloud):
    cloud()
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    source = "import os; open('résumé', 'w').write('x'); os.symlink('résumé', '最新')"
    assert run_job(source, env=ascii_only).returncode == 0
    assert results() == {"résumé": b"x", "最新": b"x"}


@pytest.mark.parametrize(("pattern", "collected"), [("*.pt", {"a.pt"}), ("typo", {"a.pt", "b"})])
def test_collect_narrows_the_results_unless_it_matches_nothing(cloud, pattern, collected):
    cloud()
    run_job("open('a.pt', 'w'); open('b', 'w')", "--collect", pattern)
    assert set(results()) == collected


def test_output_and_results_survive_a_bad_proxy(cloud):
    kinds = ("proxy-404", "proxy-502", "proxy-524", "proxy-cut")
    cloud(
        faults=tuple(Fault(kind, skip=5 * n + k) for n in range(12) for k, kind in enumerate(kinds))
    )
    write({"big": os.urandom(3 << 20)})
    done = run_job("import shutil\nfor n in range(200_000): print(n)\nshutil.copy('big', 'copy')")
    assert done.stdout.split() == [str(n) for n in range(200_000)]
    assert results() == {"copy": Path("big").read_bytes()}


def test_setup_may_replace_torch_and_the_second_gate_judges_that(cloud):
    cloud(gpus=(GpuSpec(BLACKWELL, 0.39),), images=OLD_TORCH)
    site = "$(python -c 'import site; print(site.getsitepackages()[0])')"
    config = f"{site}/torch/include/ATen/cuda/CUDAConfig.h"
    done = run_job(
        "print('ran')", "--setup", f"sed -i.old s/sm_90/sm_100/ {config} && echo replaced"
    )
    assert done.returncode == 80
    assert done.stdout == ""
    assert "replaced" in done.stderr
    assert "sm_86 sm_100" in done.stderr


def test_default_setup_installs_requirements_into_the_jobs_python(cloud):
    cloud(images=OLD_TORCH)
    with zipfile.ZipFile("tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "print('installed')")
        wheel.writestr(
            "tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n"
        )
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    write({"requirements.txt": "--no-index\n./tiny-1-py3-none-any.whl\n"})
    done = run_job("import tiny")
    assert (done.returncode, done.stdout) == (0, "installed\n"), done.stderr


def test_a_failing_setup_stops_renting(cloud):
    simulator = cloud()
    done = run_job("print('ran')", "--setup", "echo broken; exit 9")
    assert (done.returncode, done.stdout, len(simulator.world.pods)) == (84, "", 1)
    assert "broken" in done.stderr


def test_ctrl_c_signals_the_job_and_collects_what_there_is(cloud):
    cloud()
    source = "import time\ntry: print('ready'); time.sleep(600)\nfinally: open('f', 'w').write('x')"
    process, _ = start_job(source)
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert (process.returncode, results()) == (130, {"f": b"x"})


def test_a_second_ctrl_c_kills_a_job_that_ignores_the_first(cloud):
    cloud()
    source = """if 1:
        import signal, time
        signal.signal(signal.SIGINT, lambda *_: print("ignored"))
        open("f", "w").close()
        print("ready")
        time.sleep(25)
        print("survived")"""
    process, _ = start_job(source)
    process.send_signal(signal.SIGINT)
    assert process.stdout.readline() == "ignored\n"
    process.send_signal(signal.SIGINT)
    assert (process.communicate()[0], process.returncode, results()) == ("", 130, {"f": b""})


def test_a_third_ctrl_c_stops_watching_and_the_pod_is_deleted_all_the_same(cloud):
    simulator = cloud()
    process, run_id = start_job("import time; print('ready'); time.sleep(600)")
    supervisor = supervisor_of(run_id)
    os.kill(supervisor, signal.SIGSTOP)  # so that the run outlasts the command
    try:
        for reply in ("Ending the job", "Killing the job"):
            process.send_signal(signal.SIGINT)
            next(line for line in process.stderr if reply in line)
        process.send_signal(signal.SIGINT)
        process.communicate()
        assert (process.returncode, len(simulator.world.living)) == (130, 1)
    finally:
        os.kill(supervisor, signal.SIGCONT)
    eventually(lambda: not simulator.world.living)


def test_a_command_without_a_script_on_a_network_volume(cloud):
    simulator = cloud(volumes=(Volume("vol1", "US-TX-3"),))
    script = "printf $HF_HOME; printf unfinished >&2"
    done = podguard("run", "--volume", "vol1:/data", "--json", "--", "sh", "-c", script)
    output, report = done.stdout.splitlines()
    assert output.endswith("volume-vol1/huggingface")
    assert json.loads(report)["exit_code"] == 0
    lines = done.stderr.splitlines()
    lines.remove("unfinished")
    assert "rented" in [json.loads(line)["event"] for line in lines]
    assert next(iter(simulator.world.pods.values())).request["dataCenterIds"] == ["US-TX-3"]


def test_on_a_terminal_it_shows_live_progress(cloud, monkeypatch):
    cloud(boot_seconds=1.5)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    ours, theirs = pty.openpty()
    with subprocess.Popen([*PODGUARD, "run", "--", "echo", "hello"], stdout=theirs, stderr=theirs):
        screen = b""
        while b"estimated cost" not in screen:
            screen += os.read(ours, 4096)
    os.close(ours), os.close(theirs)
    assert all(part in screen for part in (b"Starting the container", b"\x1b[32m", b"hello\r\n"))


def test_the_plan_rents_nothing_and_tells_all(cloud):
    simulator = cloud(balance=2)
    write({".gitignore": "data/", "data/big": bytes(11_000_000), ".env": "A=1"})
    done = run_job("", "--dry-run", "--gpu-count", "2", "--budget", "5", "--", "--lr", "1 e")
    expected = (
        "python job.py --lr '1 e'",
        "data (11 MB",
        ".env (secret)",
        "$5.00",
        "torchrun",
        "balance of $2.00",
    )
    assert [text for text in expected if text not in done.stdout] == []
    assert done.stdout.index(A40) < done.stdout.index("4090")
    assert (done.returncode, simulator.world.pods) == (0, {})


@pytest.mark.parametrize(
    ("scenario", "options", "exit_code", "words"),
    [
        ({"gpus": (GpuSpec("NVIDIA H200", 5.29),)}, "", 85, "--max-price allows $2.00 by default"),
        ({"gpus": (GpuSpec("NVIDIA RTX A2000", 0.1),)}, "", 85, "--min-vram"),
        ({"gpus": (GpuSpec(A40, 0.4, stock="NONE"),)}, "", 85, "--wait"),
        ({"gpus": (GpuSpec(A40, 0.4, cloud="community"),)}, "", 85, "on offer"),
        ({"images": (ImageSpec(cpu="arm64"),)}, "", 83, "aarch64"),
        ({"images": (ImageSpec(require_cuda="13.2"),)}, "", 81, "CUDA 13.2"),
        ({"images": (ImageSpec(size_gb=30),)}, "--disk 20", 2, "--disk 20 is too small"),
        ({"images": (ImageSpec(name="other"),)}, "", 2, "has no image"),
        ({"provider": "vast"}, "--budget 0.01", 86, "Pulling the image"),
        ({"balance": 0}, "", 87, "balance"),
        ({"faults": (Fault("expired-key", times=99),)}, "", 87, "expired"),
        ({}, "--spot", 2, "no longer sells spot"),
        ({}, "--volume none", 2, "no network volume"),
    ],
)
def test_it_says_why_nothing_was_rented(cloud, scenario, options, exit_code, words):
    simulator = cloud(**scenario)
    done = run_job("", *options.split())
    assert done.returncode == exit_code, done.stderr
    assert words in done.stderr
    assert simulator.world.pods == {}


def test_flags_win_over_variables_which_win_over_the_file(cloud):
    cloud(gpus=(GpuSpec(A40, 0.4), GpuSpec("NVIDIA L4", 0.5), GpuSpec("NVIDIA L40S", 0.9)))
    write({"podguard.toml": '\ufeffgpu = ["l40s"]\r\nmin-vram = 20\r\n[env]\r\nA = 1\r\n'})

    def chosen(*options, **env):
        done = podguard("run", "--dry-run", "--json", *options, "--", "true", env=env)
        return [offer["gpu"] for offer in json.loads(done.stdout)["offers"]]

    assert chosen() == ["NVIDIA L40S"]
    assert chosen(PODGUARD_GPU="l4") == ["NVIDIA L4"]
    assert chosen("--gpu", "a40,l4", PODGUARD_GPU="l4") == [A40, "NVIDIA L4"]


def test_offers_of_one_model_are_told_apart_by_their_machine(cloud):
    cloud(provider="vast", gpus=(GpuSpec(A40, 0.4),))
    header, *rows = podguard("gpus").stdout.splitlines()
    assert "MACHINE" in header
    assert len(set(rows)) == 2


def test_gpus_lists_offers_with_verdicts(cloud):
    simulator = cloud(
        gpus=(*CHEAP_BLACKWELL, GpuSpec("NVIDIA H200", 5, "NONE", hosts=(HostSpec(),)))
    )
    image = f"127.0.0.1:{simulator.server_port}/pytorch:2.4.1-cuda12.4"
    offers = podguard_json("gpus", "--image", image)["offers"]
    assert [(offer["verdict"], offer["stock"]) for offer in offers] == [
        *[("fail", "high")] * 2,
        ("pass", "high"),
        ("pass", "none"),
    ]
