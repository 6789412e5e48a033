"""Projects written as their frameworks' tutorials are, with real packages and a real model.

They know nothing of podguard. `make parts` has fetched what they install and download.
"""

import functools
import json
import re
import shutil
import sys
import threading
import zipfile
from datetime import datetime
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch

from podguard.providers.sim import filesystem
from podguard.providers.sim.scenario import ImageSpec
from tests.support import ROOT, parts, run, write
from tests.support.engines import SITE, import_image, root_file_system, running_engine
from tests.support.machines import TORCH_AND_ITS_NEEDS, card, installed
from tests.support.rentals import podguard, results

pytestmark = [pytest.mark.project, pytest.mark.timeout(900)]

LOCAL = "usr/local/lib/python3.11/dist-packages"
OVERLAY = "root/.podguard-agent/environment/lib/python3.11/site-packages"


@pytest.fixture(autouse=True)
def offline(isolated, monkeypatch, tmp_path):
    wheels = str(parts.part("project-wheels"))
    variables = {
        **{f"{tool}_NO_INDEX": "1" for tool in ("PIP", "UV")},
        **{f"{tool}_FIND_LINKS": wheels for tool in ("PIP", "UV")},
        "UV_OFFLINE": "1",
        "UV_CACHE_DIR": str(tmp_path / "uv"),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_CACHE": str(parts.part("models")),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    yield
    shutil.rmtree(tmp_path / "uv", ignore_errors=True)


def run_project(folder, *arguments, **options):
    shutil.copytree(ROOT / folder, ".", dirs_exist_ok=True)
    done = podguard("run", "--report", "../report.json", *arguments, timeout=800, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    done.report = json.loads(Path("../report.json").read_text())
    return done


def test_a_lora_fine_tune_with_trainer_is_outbid_and_resumes():
    options = ("--provider", "sim", "--spot", "--checkpoint-dir", "checkpoints")
    scenario = {"PODGUARD_SIM_SCENARIO": "outbid.toml"}
    done = run_project("examples/lora", "train.py", *options, env=scenario)
    starts = re.findall(r"Training on cuda:0, from (.+)", done.stdout)
    assert starts[0] == "the start"
    assert re.fullmatch(r"checkpoints/checkpoint-\d+", starts[1])
    assert (done.report["interruptions"], done.report["left_behind"]) == (1, [])
    files = results()
    saves = {name.split("/")[1] for name in files if name.startswith("checkpoints/checkpoint-")}
    assert saves == {"checkpoint-35", "checkpoint-40"}
    history = json.loads(files["checkpoints/checkpoint-40/trainer_state.json"])["log_history"]
    assert [row["step"] for row in history] == list(range(5, 45, 5))
    assert history[-1]["loss"] < history[0]["loss"] * 0.7
    assert len(files["adapter/adapter_model.safetensors"]) > 500_000


@pytest.fixture
def hub(monkeypatch):
    """Serve distilgpt2 as the hub does, and return the list of the files that were fetched."""
    snapshot, fetched = next(parts.part("models").glob("*distilgpt2/snapshots/*")), []

    class Hub(QuietFiles):
        def send_head(self):
            path = snapshot / self.path.rpartition("/")[2]
            is_there = "/resolve/" in self.path and path.is_file()
            self.send_response(200 if is_there else 404)
            self.send_header("X-Repo-Commit", snapshot.name)
            self.send_header(
                *(("ETag", path.resolve().name) if is_there else ("X-Error-Code", "EntryNotFound"))
            )
            self.send_header("Content-Length", path.stat().st_size if is_there else 0)
            self.end_headers()
            fetched.extend([path.name] if is_there and self.command == "GET" else [])
            return path.open("rb") if is_there else None

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.delenv("HF_HUB_OFFLINE"), monkeypatch.delenv("HF_HUB_CACHE")
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield fetched
        server.shutdown()


@pytest.mark.timeout(1800)
def test_the_trainer_is_broken_mended_cut_short_and_resumed_on_one_pod(hub):
    def run_it(*arguments):
        done = podguard("run", "--report", "../report.json", *arguments, timeout=800)
        report = json.loads(Path("../report.json").read_text())
        runs.append((done.stderr.count("Installed "), report["attempts"][0]["pod"]))
        return done, report

    def weights(report):
        return Path(report["results"], "adapter/adapter_model.safetensors").read_bytes()

    shutil.copytree(ROOT / "examples/lora", ".", dirs_exist_ok=True)
    source, runs = Path("train.py").read_text(), []
    options = ("train.py", "--provider", "sim", "--keep", "10m", "--checkpoint-dir", "checkpoints")
    options += ("--min-download", "0")  # which would fetch a part of the model too
    try:
        write({"train.py": source.replace("learning_rate", "lerning_rate")})
        broken, _ = run_it(*options)
        assert (broken.returncode, "lerning_rate" in broken.stderr) == (1, True), broken.stderr
        write({"train.py": source})
        mended, whole = run_it(*options)
        assert mended.returncode == 0, mended.stderr
        stalls = (
            "import time\nTrainer.log = lambda t, *_: t.state.global_step > 22 and time.sleep(900)"
        )
        write({"train.py": source.replace("\n\ndef sums", f"{stalls}\ndef sums")})
        seconds = datetime.fromisoformat(whole["ended"]) - datetime.fromisoformat(whole["started"])
        cut_short, report = run_it(*options, "--timeout", f"{seconds.total_seconds() * 1.2:.0f}s")
        assert cut_short.returncode == 86, cut_short.stderr
        write({"train.py": source})
        resumed, report = run_it("--resume", report["id"], "--timeout", "1h", "--keep", "0")
    finally:
        podguard("cancel", "--all")
    assert re.search(r"from checkpoints/checkpoint-\d+", resumed.stdout), resumed.stderr
    assert weights(report) == weights(whole)
    setups, pods = zip(*runs, strict=True)
    assert (setups[0] > 0, setups[1:], len(set(pods))) == (True, (0, 0, 0), 1)
    assert hub.count("model.safetensors") == 1


def test_a_uv_project_with_its_own_cuda_torch():
    shutil.copytree(ROOT / "tests/projects/uv_project", ".", dirs_exist_ok=True)
    locked = run(Path(sys.executable).with_name("uv"), "lock", "--python", sys.executable)
    assert locked.returncode == 0, locked.stderr
    done = run_project("tests/projects/uv_project", "main.py", "--provider", "sim")
    assert done.stdout == "torch 2.14.1+cu130: y = 3.0 x + 1.0\n"
    assert set(results()) == {"line.pt"}


def assert_lightning_came_home(done):
    assert "Trained on cuda:0" in done.stdout
    (checkpoints,) = Path("outputs").glob("*/lightning_logs/version_0/checkpoints")
    assert (checkpoints / "last.ckpt").is_symlink()
    assert torch.load(checkpoints / "last.ckpt")["epoch"] == 2
    assert [name for name in results() if name.endswith(".hydra/config.yaml")]


def test_lightning_with_hydra():
    done = run_project("tests/projects/lightning_hydra", "train.py", "--provider", "sim")
    assert_lightning_came_home(done)


class QuietFiles(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def engine():
    with running_engine() as client:
        yield client


@pytest.fixture
def in_a_container(engine, offline, monkeypatch, tmp_path):
    """Make an image as RunPod's are: Debian's Python and packages, with PyPI's pip over them."""
    monkeypatch.setenv("DOCKER_HOST", engine.host)
    wheels = parts.part("project-wheels")
    handler = functools.partial(QuietFiles, directory=wheels)
    with zipfile.ZipFile(next(wheels.glob("pip-*"))) as pip:
        pip.extractall(tmp_path / "local")

    def options(*more, **env):
        debians = [(path, f"{SITE}/{path.name}") for path in Path("/", SITE).glob("cryptography*")]
        libraries = run("ldd", next(Path(torch.__file__).parent.glob("lib/libtorch_cpu.so"))).stdout
        system = [(path, path) for path in re.findall(r"=> (/(?:usr/)?lib\S+)", libraries)]
        files = [(tmp_path / "local", LOCAL), *debians, *system, *more]
        variables = {
            "SIMCARD": json.dumps(card(torch="2.8.0+cu128")["SIMCARD"]),
            "PYTHONPATH": "/card",
            "HOME": "/root",
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": f"http://127.0.0.1:{server.server_port}/",
            **env,
        }
        image = import_image(
            engine, "example/job", root_file_system(torch=False, more=files), **variables
        )
        return "--provider", "docker", "--image", image

    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield options
        server.shutdown()


@pytest.mark.xdist_group("docker")
def test_lightning_with_hydra_in_a_container_whose_python_debian_owns(in_a_container, tmp_path):
    real = [(path, f"opt/real/{path.name}") for path in installed(*TORCH_AND_ITS_NEEDS)]
    filesystem.claim_torch(ImageSpec(torch="2.8.0+cu128"), tmp_path / "local")
    write({"local/real.pth": "/opt/real\n"}, tmp_path)
    options = in_a_container(*real)
    assert_lightning_came_home(run_project("tests/projects/lightning_hydra", "train.py", *options))


@pytest.mark.xdist_group("docker")
@pytest.mark.parametrize(
    ("setup", "folder"),
    [((), OVERLAY), (("--setup", "pip install -r requirements.txt"), LOCAL)],
    ids=["uv", "pip"],
)
def test_setup_upgrades_a_package_that_debian_owns_and_a_model_at_the_root_comes_home(
    in_a_container, setup, folder
):
    source = """if 1:
        import cryptography, os
        print(cryptography.__file__, os.environ.get("HF_HUB_ENABLE_HF_TRANSFER"))
        os.mkdir("/output"), open("/output/model.pt", "w").write("weights")"""
    write({"requirements.txt": "cryptography>=43", "job.py": source})
    done = podguard("run", "job.py", *setup, *in_a_container(HF_HUB_ENABLE_HF_TRANSFER="1"))
    assert done.stdout == f"/{folder}/cryptography/__init__.py None\n", done.stderr
    assert results() == {"_elsewhere/disk/output/model.pt": b"weights"}
