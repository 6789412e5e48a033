"""Runs whose GPU work is not torch's."""

import os

import pytest

from podguard.providers.sim.scenario import GpuSpec, HostSpec, ImageSpec
from tests.support import binaries, parts, write
from tests.support.packages import site_packages
from tests.support.rentals import A40, RTX_5090, blames, run_job

pytestmark = pytest.mark.slow

OLD_TORCH = (ImageSpec(torch="2.4.1+cu124"),)
JAX_JOB = "import jax\nprint(jax.default_backend(), jax.numpy.arange(4).sum())"


def with_packages(*folders):
    """Return the options that let a job see these folders, as if its image held them."""
    return "--env", f"PYTHONPATH={os.pathsep.join(map(str, folders))}"


def test_a_jax_job_runs_on_a_card_that_the_images_torch_cannot_use(cloud):
    cloud(gpus=(GpuSpec(RTX_5090, 0.9),), images=OLD_TORCH)
    plugins = (parts.part(f"packages/jax-cuda12-{name}*") for name in ("plugin", "pjrt"))
    done = run_job(JAX_JOB, *with_packages(*plugins, site_packages("frameworks")))
    assert (done.returncode, done.stdout) == (0, "gpu 6\n"), done.stderr
    assert "through JAX matched the CPU" in done.stderr


@pytest.mark.parametrize(
    ("is_installed", "words"), [(False, "The job needs jax"), (True, "fell back to the CPU")]
)
def test_a_jax_job_that_would_not_use_the_gpu_never_starts(cloud, is_installed, words):
    simulator = cloud()
    done = run_job(JAX_JOB, *(with_packages(site_packages("frameworks")) if is_installed else ()))
    assert (done.returncode, done.stdout, len(simulator.world.pods)) == (83, "", 1), done.stderr
    assert (words in done.stderr, "The gate passed" in done.stderr) == (True, False)


def test_a_package_for_a_newer_cuda_goes_straight_to_a_driver_that_runs_it(cloud):
    hosts = tuple(HostSpec(cuda=level) for level in ("12.4", "12.8", "12.9", "13.0"))
    cloud(gpus=(GpuSpec(A40, 0.4, hosts=hosts),))
    library = binaries.cuda_library("sm_80 compute_80", isa=(9, 0))
    write({"engine/__init__.py": "", "engine/ops.so": library})
    done = run_job("import engine")
    assert (done.returncode, blames(done)) == (0, ["driver", None]), done.stderr


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (
            "CUDA out of memory. Tried to allocate 2.00 GiB",
            "these 48 GB: NVIDIA H100 80GB HBM3 (80 GB, $2.70 ",
        ),
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 7 bytes", "B200 (180 GB"),
    ],
)
def test_after_running_out_of_gpu_memory_the_offers_with_more_are_named(cloud, error, words):
    prices = {A40: 0.4, "NVIDIA L40S": 0.9, "NVIDIA H100 80GB HBM3": 2.7, "NVIDIA B200": 6}
    sold_out = GpuSpec("NVIDIA A100 80GB PCIe", 1.4, stock="NONE")
    simulator = cloud(gpus=(*(GpuSpec(*each) for each in prices.items()), sold_out))
    done = run_job(f"raise RuntimeError({error!r})")
    assert (done.returncode, len(simulator.world.pods)) == (1, 1)
    assert words in done.report["warnings"][-1]
    assert "A100" not in done.stderr.rpartition("In stock with more")[2]
