"""A job that names no image gets the smallest of its provider's own that will do."""

import dataclasses

import pytest

from podguard.images import facts
from podguard.model.store import Store
from podguard.pods.pod import Accounts
from podguard.providers.provider import Provider
from podguard.providers.sim import scenario
from podguard.providers.sim.scenario import GpuSpec, ImageSpec
from podguard.service import launch
from podguard.supervisor import kept_pods, loop
from podguard.supervisor.group import Group
from tests.support import parts, write
from tests.support.plans import quote_for
from tests.support.rentals import A40, RTX_4090, podguard, settings_for_both, supervise_here

USUAL = "runpod/pytorch:1.0.2-cu1281-torch280-ubuntu2404"
SMALL_TORCH = "vastai/pytorch:2.8.0-cu128-cuda-12.9-mini-py312-2026-08-21"
WHOLE_TORCH = "vastai/pytorch:2.8.0-cuda-12.8.1-py312-24.04"
IMAGES = tuple(
    dataclasses.replace(each, env=(*each.env, "PYTHON_VERSION=3.12"))
    for each in scenario.parse("").images
)


@pytest.fixture
def market(cloud, monkeypatch):
    """Start a simulator that also answers for Docker Hub."""

    def started(provider, **changes):
        simulator = cloud(provider=provider, **{"images": IMAGES, **changes})
        monkeypatch.delenv("PODGUARD_IMAGE")
        monkeypatch.setattr(Provider, "registry", simulator.url)
        return simulator

    return started


def plan_for(files, *options):
    write({"job.py": "import torch", **files})
    return quote_for(["job.py", *options], Store())


@pytest.mark.parametrize(
    ("files", "options", "image"),
    [
        ({}, (), SMALL_TORCH),
        ({"job.py": "import torch, yaml"}, (), SMALL_TORCH),
        ({"job.py": "from torch.utils.cpp_extension import load"}, (), WHOLE_TORCH),
        ({"kernel.cu": ""}, (), WHOLE_TORCH),
        ({}, ("--setup", "make"), WHOLE_TORCH),
        ({}, ("--keep", "5m"), WHOLE_TORCH),
        ({"job.py": "import torch, requests"}, (), USUAL),
    ],
)
def test_a_job_without_requirements_on_vast(market, files, options, image):
    market("vast")
    software = plan_for(files, *options).plan.software
    assert (software.image, software.build.torch) == (image, "2.8.0+cu128")


@pytest.mark.parametrize(
    "arguments",
    [("--", "python", "-m", "pytest"), ("--each", "s=job,b", "--", "python", "{s}.py")],
)
def test_code_beyond_the_first_script_may_need_the_toolkit(market, arguments):
    market("vast")
    write({"job.py": "", "b.py": "import torch.utils.cpp_extension"})
    assert quote_for(list(arguments), Store()).plan.software.image == WHOLE_TORCH


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("provider", "requirements", "source", "image"),
    [
        ("runpod", "torch\ntransformers", "", USUAL),
        ("runpod", "torch==2.8.0", "", USUAL),
        ("runpod", "torch==2.6.0\ntransformers", "", "runpod/base:1.0.2-ubuntu2404"),
        ("runpod", "torch==2.6.0", "import torchvision", USUAL),
        ("runpod", "vllm==0.8.5.post1", "", "runpod/base:1.0.2-cuda1281-ubuntu2404"),
        ("vast", "transformers", "", SMALL_TORCH),
        ("vast", "cupy-cuda12x", "", WHOLE_TORCH),
        ("vast", "torch==2.6.0", "", "vastai/base-image:stock-ubuntu24.04-py312-2026-08-21"),
    ],
)
def test_a_job_with_requirements(market, index, provider, requirements, source, image):
    index.folders.insert(0, parts.part("index-metadata"))
    market(provider)
    files = {"requirements.txt": requirements, "job.py": f"import torch\n{source}"}
    assert plan_for(files).plan.software.image == image


def test_a_tag_that_is_gone_gives_way_to_the_next(market):
    market("vast", images=tuple(each for each in IMAGES if each.name.startswith("runpod/")))
    quote = plan_for({})
    assert quote.plan.software.image == USUAL
    assert f"The default image {SMALL_TORCH} is gone, so a larger one is used." in quote.warnings


@pytest.mark.parametrize("name", [SMALL_TORCH, WHOLE_TORCH])
def test_each_tag_tells_the_same_torch_and_python_without_its_registry(name):
    usual, own = (facts.learn(each, registry_url="http://127.0.0.1:9") for each in (USUAL, name))
    assert (own.build.torch, own.contents.python) == (usual.build.torch, usual.contents.python)


@pytest.mark.parametrize(("cheaper", "image"), [("runpod", USUAL), ("vast", SMALL_TORCH)])
def test_each_of_two_providers_gets_its_own(market, monkeypatch, cheaper, image):
    clouds = {
        name: market(
            name, gpus=(GpuSpec(gpu, 0.4 if name == cheaper else 0.9),), images=(ImageSpec(),)
        )
        for name, gpu in (("runpod", A40), ("vast", RTX_4090))
    }
    for name, value in settings_for_both(**clouds).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("PODGUARD_IMAGE")
    assert supervise_here("").outcome == "succeeded"
    assert [pod.image_name for pod in clouds[cheaper].world.pods.values()] == [image]
    run = Store().find("id")
    assert run.plan.software.at(run.endpoint).image == image


def test_a_kept_pods_image_goes_before_a_smaller_one(market):
    market("vast", images=(ImageSpec(),))
    write({"job.py": ""})
    launch.commit(quote_for(["job.py", "--keep", "1m"], Store()), Store(), "id")
    loop.own("id", Accounts(), Group())
    assert quote_for(["job.py"], Store()).plan.takes_from == "id"
    kept_pods.delete(Store(), "id", Accounts())


@pytest.mark.slow
@pytest.mark.parametrize("image", ["runpod/base:1.0.2-ubuntu2404", "vastai/base-image:cuda-12.8.1"])
def test_a_rehearsal_has_pip_in_an_image_without_torch(image):
    command = ("python", "-m", "pip", "--version")
    done = podguard("run", "--provider", "sim", "--image", image, "--force", "--", *command)
    assert done.stdout.startswith("pip "), done.stderr
