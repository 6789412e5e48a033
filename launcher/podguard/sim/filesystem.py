"""A simulated image's files: its Pythons, and a torch that only claims to be a CUDA build."""

from __future__ import annotations

import os
import site
import sys
from pathlib import Path

from .scenario import Image

CARD = Path(__file__).with_name("card")
_SYSTEM_FOLDERS = ("/usr/bin", "/bin", "/usr/sbin")


def link_tools(folder: Path) -> None:
    """Give pods this machine's ordinary commands, but not its Pythons."""
    folder.mkdir()
    tools = {p.name: p for name in _SYSTEM_FOLDERS[::-1] for p in Path(name).glob("*")}
    for name, path in tools.items():
        if not name.startswith(("python", "pip", "pypy")):
            (folder / name).symlink_to(path)


def unpack(image: Image, disk: Path) -> list[str]:
    """Lay out a container disk, and return its part of PATH.

    As in RunPod's images, `python3` has no torch and `python` does. Both are virtual environments,
    so that what a job installs stays in its pod.
    """
    for name in ("root", "tmp"):
        (disk / name).mkdir(parents=True, exist_ok=True)
    if not image.python:
        return []
    _environment(disk / "usr", "python3")
    packages = _environment(disk / "usr/local", "python")
    if image.torch:
        (packages / "host.pth").write_text("\n".join([*site.getsitepackages(), str(CARD), ""]))
        _claim_torch(image, packages)
    return [str(disk / "usr/local/bin"), str(disk / "usr/bin")]


def _environment(prefix: Path, command: str) -> Path:
    packages = prefix / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages"
    if not packages.exists():
        real = os.path.realpath(sys.executable)
        packages.mkdir(parents=True)
        (prefix / "bin").mkdir()
        (prefix / "bin" / command).symlink_to(real)
        config = f"home = {os.path.dirname(real)}\ninclude-system-site-packages = false\n"
        (prefix / "pyvenv.cfg").write_text(config)
    return packages


def _claim_torch(image: Image, packages: Path) -> None:
    variant = image.torch.partition("+")[2]
    cuda = None if variant == "cpu" else f"{variant[2:-1]}.{variant[-1]}"
    codes = (f"-gencode;arch=compute_{t.partition('_')[2]},code={t}" for t in image.targets.split())
    files = {
        "torch/__init__.py": "import simcard.pytorch\n\nsimcard.pytorch.stand_in()\n",
        "torch/version.py": f"__version__ = {image.torch!r}\ncuda = {cuda!r}\nhip = None\n",
        "torch/include/ATen/cuda/CUDAConfig.h": f'#define NVCC_FLAGS_EXTRA "{";".join(codes)}"\n',
        f"torch-{image.torch}.dist-info/METADATA": (
            f"Metadata-Version: 2.1\nName: torch\nVersion: {image.torch}\n"
        ),
    }
    record = f"torch-{image.torch}.dist-info/RECORD"
    for name, content in (files | {record: "".join(f"{n},,\n" for n in (*files, record))}).items():
        (packages / name).parent.mkdir(parents=True, exist_ok=True)
        (packages / name).write_text(content)
