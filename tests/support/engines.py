"""A real Docker engine of the tests' own, and images for it made from this machine's files."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import docker
import pytest

from . import CARD, eventually, parts, run
from .machines import card, torch_files

SITE = "usr/lib/python3/dist-packages"
DEFAULT_IMAGE = "runpod/pytorch:1.0.2-cu1281-torch280-ubuntu2404"
_ISOLATED = ["--bridge", "none", "--iptables=false", "--ip-forward=false", "--ip-masq=false"]


@contextlib.contextmanager
def running_engine():
    dockerd = parts.program("dockerd")
    if os.geteuid():
        pytest.skip("needs root, to start a Docker engine")
    folder = tempfile.mkdtemp(prefix="engine")
    host = f"unix://{folder}/docker.sock"
    places = [f"--{name}={folder}/{name}" for name in ("data-root", "exec-root", "pidfile")]
    with open(f"{folder}/log", "w") as log:
        command = [dockerd, "--host", host, *places, *_ISOLATED]
        daemon = subprocess.Popen(command, stdout=log, stderr=log)

    def connect():
        with contextlib.suppress(docker.errors.DockerException):
            return docker.DockerClient(host, timeout=300)

    try:
        client = eventually(connect)
        client.host = host
        yield client
    finally:
        daemon.terminate()
        daemon.wait()
        shutil.rmtree(folder, ignore_errors=True)


def import_image(engine, name, files, **env):
    changes = [f"ENV {key} {value}" for key, value in env.items()]
    path = "ENV PATH=/usr/local/bin:/usr/bin:/bin"
    engine.api.import_image_from_data(files, name, changes=[path, *changes])
    return name


def import_the_default_image(engine, *more, **env):
    """Import the stand-in for RunPod's PyTorch image, with a simulated card under its real torch.

    `more` are paths of this machine that it gets too.
    """
    workspace = {"HF_HOME": "huggingface", "PIP_CACHE_DIR": "pip", "UV_CACHE_DIR": "uv"}
    described = {**json.loads(card()["SIMCARD"]), "host_packages": []}
    variables = {
        **{name: f"/workspace/.cache/{folder}/" for name, folder in workspace.items()},
        **dict.fromkeys(("HF_HUB_ENABLE_HF_TRANSFER", "HF_XET_HIGH_PERFORMANCE"), "1"),
        "PIP_BREAK_SYSTEM_PACKAGES": "1",
        "PIP_ROOT_USER_ACTION": "ignore",
        "PYTHONUNBUFFERED": "True",
        "SHELL": "/bin/bash",
        "HOME": "/root",
        "TZ": "Etc/UTC",
        "SIMCARD": json.dumps(json.dumps(described)),
        "PYTHONPATH": "/card",
        **env,
    }
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", dereference=True) as tar:
        tar.add(CARD, "card")
        for path in more:
            tar.add(path)
    import_image(engine, DEFAULT_IMAGE, buffer.getvalue(), **variables)
    # Importing 8 GB takes minutes, so the files are copied straight into the layer.
    layer = engine.api.inspect_image(DEFAULT_IMAGE)["GraphDriver"]["Data"]["UpperDir"]
    done = run("cp", "-an", f"{parts.part('default-image')}/.", layer)
    assert os.path.exists(f"{layer}/usr/local/bin/uv"), done.stderr[:1000]
    return DEFAULT_IMAGE


def root_file_system(*, python=True, torch=True, more=()):
    """Make a base of busybox and Debian's Python, with no CA certificates.

    `more` lists pairs of a path here and its place in the image.
    """
    busybox, buffer = parts.program("busybox"), io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", dereference=True) as tar:

        def add(name, content=b"", **facts):
            member = tarfile.TarInfo(name)
            for key, value in {"size": len(content), "mode": 0o755, **facts}.items():
                setattr(member, key, value)
            tar.addfile(member, io.BytesIO(content))

        tar.add(busybox, "bin/busybox")
        for name in set(run(busybox, "--list").stdout.split()) - {"busybox"}:
            add(f"bin/{name}", type=tarfile.SYMTYPE, linkname="busybox")
        add("usr/bin/env", type=tarfile.SYMTYPE, linkname="/bin/busybox")
        add("tmp", type=tarfile.DIRTYPE, mode=0o1777)
        if python:
            library = Path(
                run("/usr/bin/python3", "-c", "import os; print(os.__file__)").stdout
            ).parent
            linked = run(
                "ldd", "/usr/bin/python3", *library.glob("lib-dynload/*.so")
            ).stdout.split()
            for path in {
                "/usr/bin/python3",
                *(w for w in linked if w.startswith("/") and w[-1] != ":"),
            }:
                tar.add(path)
            unneeded = ("/test/", "/config-3", "sitecustomize")
            tar.add(
                library, filter=lambda m: None if any(part in m.name for part in unneeded) else m
            )
            tar.add(CARD, "card")
        for name, content in torch_files().items() if torch else ():
            add(f"{SITE}/{name}", content.encode())
        for path, place in more:
            known = set(tar.getnames())
            tar.add(path, place, filter=lambda m, known=known: None if m.name in known else m)
    return buffer.getvalue()
