"""Environments put together from the real GPU packages that `make parts` installs."""

from pathlib import Path

from podguard_entrypoint.gate.tables import gpus, torch_builds

from . import parts
from .machines import card, environment, torch_files

# The files of NVIDIA's wheels for CUDA 12. The gate looks only at their names.
_CUDA_12 = (
    "cudart.so.12 cublas.so.12 cublasLt.so.12 cudnn.so.9 cufft.so.11 curand.so.10 cusolver.so.11 "
    "cusparse.so.12 cupti.so.12 nccl.so.2 nvJitLink.so.12 nvrtc.so.12 nvshmem_host.so.3"
)


def site_packages(part):
    return parts.part(f"{part}/lib/*/site-packages")


def assembled(packages=(), torch=None, libraries=None, over=(), files=None):
    """Return a Python with real packages, a torch that is only for reading, and CUDA's libraries.

    It also sees what the parts in `over` hold.
    """
    folders = [parts.part(f"packages/{name}") for name in packages]
    files = {
        "parts.pth": "\n".join(map(str, [*folders, *map(site_packages, over)])),
        **(files or {}),
    }
    if torch:
        build = torch_builds.lookup(torch, "linux-x86_64")
        files.update(torch_files(torch, " ".join(build.targets if build else ())))
    if libraries == 12:
        files.update((f"nvidia/all/lib/lib{name}", "") for name in _CUDA_12.split())
    python = environment("env", files)
    if libraries == 13:
        here = next(Path("env").glob("lib/*/site-packages"))
        (here / "nvidia").symlink_to(site_packages("cuda-torch") / "nvidia")
    return python


def card_named(name, cuda="13.2", **settings):
    model = gpus.resolve(name)
    return card(int(model.arch[3:]), model.name, cuda=cuda, **settings)
