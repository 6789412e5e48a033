"""A simulated image's files: its Pythons, and a torch that only claims to be a CUDA build."""

from __future__ import annotations

import importlib.util
import os
import platform
import shlex
import site
import sys
import sysconfig
from pathlib import Path

from podguard_entrypoint.gate.tables import torch_builds

from .scenario import ImageSpec

CARD = Path(__file__).with_name("card")
_SYSTEM_FOLDERS = ("/usr/bin", "/bin", "/usr/sbin")
_NVIDIA_SMI = "import simcard.smi; simcard.smi.main()"
_RUN_SCRIPT = "exec(compile(open({0!r}, 'rb').read(), {0!r}, 'exec'))"
_OLD_UV = """#!/bin/sh
case " $* " in
  " --version "|" -V ") echo uv 0.9.0; exit;;
  *" --excludes"*) echo "error: unexpected argument '--excludes' found" >&2; exit 2;;
esac
exec {} "$@"
"""
_NOT_SHARED = ("python", "pip", "pypy", "activate", "Activate", "podguard", "nvidia-smi")
_PASSED_ON = (
    "PIP_",
    "UV_",
    "SSL_CERT_",
    "REQUESTS_CA_",
    "HF_HUB_",
    "HF_ENDPOINT",
    "PYTHONPYCACHEPREFIX",
)


def inherited_variables() -> dict[str, str]:
    """Return the variables that tell of this machine's Python and indexes, which pods use."""
    own = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
    return {**own, "PYTHON_VERSION": platform.python_version()}


def link_tools(folder: Path) -> None:
    """Give pods this machine's ordinary commands, but neither its Pythons nor its GPUs."""
    folder.mkdir()
    tools = {p.name: p for name in _SYSTEM_FOLDERS[::-1] for p in Path(name).glob("*")}
    for name, path in tools.items():
        if not name.startswith(_NOT_SHARED):
            (folder / name).symlink_to(path)


def unpack(image: ImageSpec, disk: Path) -> list[str]:
    """Lay out a container disk, and return its part of PATH.

    As in RunPod's images, `python3` has no torch and `python` does. Both are virtual environments,
    so that what a job installs stays in its pod. With torch come the other packages that are
    installed beside podguard, and their commands.
    """
    for name in ("root", "tmp"):
        (disk / name).mkdir(parents=True, exist_ok=True)
    if not image.python:
        return []
    of_the_system = _environment(disk / "usr", "python3")
    packages = _environment(disk / "usr/local", "python")
    _write_command(disk / "usr/bin/nvidia-smi", disk / "usr/bin/python3", _NVIDIA_SMI)
    if image.torch:
        # The path is for tools that only read this file, and the call runs the folder's own .pth.
        lines = (f"{f}\nimport site; site.addsitedir({f!a})\n" for f in site.getsitepackages())
        (packages / "host.pth").write_text("".join(lines))
        claim_torch(image, packages)
        _share_commands(disk / "usr/local/bin")
    elif image.pip and (pip := importlib.util.find_spec("pip")) and pip.origin:
        (shared := disk / "usr/local/share").mkdir(exist_ok=True)  # where no upgrade writes
        if not (shared / "pip").exists():
            (shared / "pip").symlink_to(Path(pip.origin).parent)
        for folder in (of_the_system, packages):
            (folder / "pip.pth").write_text(f"{shared}\n")
    if image.torch_family:
        _claim_its_family(image, packages)
    if image.old_uv:
        from uv import find_uv_bin

        (disk / "usr/local/bin/uv").write_text(_OLD_UV.format(shlex.quote(find_uv_bin())))
        (disk / "usr/local/bin/uv").chmod(0o755)
    return [str(disk / "usr/local/bin"), str(disk / "usr/bin")]


def claim_torch(image: ImageSpec, packages: Path) -> None:
    """Write the files by which the gate and pip know a torch, around this machine's real one."""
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


def _share_commands(folder: Path) -> None:
    """Let the commands of this machine's packages run with the pod's Python."""
    for path in Path(sysconfig.get_path("scripts")).glob("*"):
        target = folder / path.name
        if path.name.startswith(_NOT_SHARED) or not path.is_file() or os.path.lexists(target):
            continue
        with path.open("rb") as file:
            start = file.read(4096)
        if start.startswith(b"#!") and b"python" in b"".join(start.split(b"\n")[:2]):
            _write_command(target, folder / "python", _RUN_SCRIPT.format(str(path)))
        else:  # not a link, which pip might write through when it upgrades the package
            target.write_text(f'#!/bin/sh\nexec {shlex.quote(str(path))} "$@"\n')
            target.chmod(0o755)


def _write_command(path: Path, python: Path, source: str) -> None:
    path.write_text(f"#!{python}\n{source}\n")
    path.chmod(0o755)


def _environment(prefix: Path, command: str) -> Path:
    packages = prefix / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages"
    if not packages.exists():
        real = os.path.realpath(sys.executable)
        packages.mkdir(parents=True)
        (prefix / "bin").mkdir()
        (prefix / "bin" / command).symlink_to(real)
        config = f"home = {os.path.dirname(real)}\ninclude-system-site-packages = false\n"
        (prefix / "pyvenv.cfg").write_text(config)
        # The card stays, whatever a job does to PYTHONPATH.
        install = f"import simcard; simcard.install_in_image({str(prefix)!a})"
        (packages / "card.pth").write_text(f"{CARD}\n{install}\n")
    return packages


def _claim_its_family(image: ImageSpec, packages: Path) -> None:
    """Write their metadata alone. An import finds this machine's, if it has them."""
    for name, version in torch_builds.family_of(image.torch).items():
        if torch := torch_builds.torch_required_by(name, version):
            folder = packages / f"{name}-{version}.dist-info"
            folder.mkdir(exist_ok=True)
            fields = f"Name: {name}\nVersion: {version}\nRequires-Dist: torch=={torch}\n"
            (folder / "METADATA").write_text(f"Metadata-Version: 2.1\n{fields}")
            if not importlib.util.find_spec(name):
                (folder / "hollow").touch()
            (folder / "RECORD").write_text(f"{folder.name}/METADATA,,\n{folder.name}/RECORD,,\n")
