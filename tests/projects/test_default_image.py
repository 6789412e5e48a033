"""Setups in a stand-in for the default image, with the real torch. Its pip is the judge."""

import json
import random

import pytest

from podguard.model.store import Store
from podguard_entrypoint import archive
from tests.support import parts, write
from tests.support.engines import import_the_default_image, running_engine
from tests.support.indexes import Index
from tests.support.plans import quote_for, refusal
from tests.support.rentals import podguard

pytestmark = [pytest.mark.project, pytest.mark.timeout(1500), pytest.mark.xdist_group("default")]

FAMILIES = {"2.6.0": "0.21.0", "2.7.1": "0.22.1", "2.8.0": "0.23.0", "2.9.1": "0.24.1"}
TORCHES = ("", "torch", "torch>=2.4", "torch==2.6.0", "torch<2.8", "torch>=2.9", "pins-torch")
OTHERS = (
    *("torchvision", "torchaudio", "torchvision==0.23.0", "on-vision", "plain", "plain<2"),
    *("numpy", "numpy<2", "on-numpy", "jinja2>=3", "traitlets==4.0", "pillow>=99"),
)
INSTALL = """if 1:
    import json, subprocess, sys
    sys.path.insert(0, "/given/agent.pyz")
    from podguard_entrypoint.agent import installing
    order = installing.Install(**json.load(open("/given/order.json")))
    subprocess.run(installing.command(sys.executable, order, "/tmp"), check=True)
    print(installing.result("/tmp")[0])"""


@pytest.fixture(scope="module")
def engine():
    with running_engine() as client:
        client.image = import_the_default_image(client)
        yield client


@pytest.fixture
def in_the_image(engine, isolated, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", engine.host)
    monkeypatch.setenv("PODGUARD_PROVIDER", "docker")


@pytest.fixture(scope="module")
def small_wheels(tmp_path_factory):
    """Packages that depend on each other as the real ones do, and hold next to nothing."""
    with Index(tmp_path_factory.mktemp("index") / "index", parts.part("setup-wheels")) as index:
        for torch, vision in FAMILIES.items():
            index.add("torch", torch, "jinja2", "sympy")
            index.add("torchvision", vision, f"torch=={torch}", "numpy", "pillow")
            index.add("torchaudio", torch, f"torch=={torch}")
        for name, versions in {"numpy": "1.26.4 2.3.0", "plain": "1.0 2.0", "pillow": "99"}.items():
            for version in versions.split():
                index.add(name, version)
        index.add("traitlets", "4.0"), index.add("sympy", "1.14.0")
        index.add("pins-torch", "1.0", "torch==2.7.1")
        index.add("on-vision", "1.0", "torchvision")
        index.add("on-numpy", "1.0", "numpy>=2.2"), index.add("on-numpy", "0.9", "numpy>=1")
        yield index


def versions_in(rows):
    return {row["name"].lower().replace("_", "-"): row["version"] for row in rows}


@pytest.mark.parametrize("seed", range(14))
def test_what_is_installed_is_what_pip_would_leave_less_what_it_breaks(
    in_the_image, engine, small_wheels, tmp_path, monkeypatch, seed
):
    lines = [TORCHES[seed % len(TORCHES)], *random.Random(seed).sample(OTHERS, 3)]
    write({"requirements.txt": "\n".join(lines), "job.py": ""})
    monkeypatch.setenv("PIP_INDEX_URL", small_wheels.url)
    container = engine.containers.run(
        engine.image,
        ["sleep", "600"],
        detach=True,
        network_mode="host",
        volumes=[f"{tmp_path}:/given"],
        working_dir="/given/project",
        environment={"PIP_INDEX_URL": small_wheels.url, "PIP_DISABLE_PIP_VERSION_CHECK": "1"},
    )

    def there(*command, must_succeed=True):
        exit_code, (output, errors) = container.exec_run(command, demux=True)
        assert not (exit_code and must_succeed), (lines, output, errors)
        return (output or b"").decode()

    try:
        before = versions_in(json.loads(there("pip", "list", "--format=json")))
        asked = ("install", "-q", "--dry-run", "--report=-", "-r", "requirements.txt")
        if not (report := there("pip", *asked, must_succeed=False)):
            assert "Nothing was rented" in refusal("job.py"), lines
            return
        by_pip = versions_in(each["metadata"] for each in json.loads(report)["install"])
        order = quote_for(["job.py"], Store()).plan.task.install
        write({"order.json": json.dumps(order._asdict()), "agent.pyz": archive.build()}, tmp_path)
        python = there("python", "-c", INSTALL).strip()
        after = versions_in(json.loads(there(python, "-m", "pip", "list", "--format=json")))
        there(python, "-m", "pip", "check")
    finally:
        container.remove(force=True)
    expected = before | by_pip
    if torch := by_pip.get("torch"):
        expected |= {"torchvision": FAMILIES[torch], "torchaudio": torch} | by_pip
    hidden = expected.keys() - after.keys()
    assert after == {name: expected[name] for name in expected.keys() - hidden}, lines
    assert bool(hidden) == ("traitlets" in by_pip), lines
    assert hidden.isdisjoint({*by_pip, "torch", "numpy", "requests"})


def test_an_older_torch_gets_its_torchvision_although_the_job_lists_none(in_the_image, tmp_path):
    source = """if 1:
        from transformers import Qwen2ForCausalLM
        import torch, torchaudio, torchvision
        print(torch.__version__, torchvision.__version__, torch.ones(2).cuda().sum().item())"""
    write({"requirements.txt": "torch==2.6.0\ntransformers==4.51.3", "job.py": source})
    with Index(tmp_path / "index", parts.part("older-torch-wheels")) as index:
        done = podguard("run", "job.py", f"--env=PIP_INDEX_URL={index.url}", timeout=1200)
    assert done.stdout == "2.6.0+cu124 0.21.0+cu124 2.0\n", done.stderr
    assert "Warning" not in done.stderr
