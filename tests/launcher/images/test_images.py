"""Reading images from a registry, and guessing when they cannot be read."""

import base64
import contextlib
import gzip
import json
import os
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import urllib3

from podguard.images import guess
from podguard.images.facts import learn
from podguard.images.image import NoSuchImageError, Reference, UnreadableImageError
from podguard.images.layers import zstd
from podguard_entrypoint.gate.binaries import read_library
from tests.support import binaries, parts, write
from tests.support.machines import torch_files
from tests.support.registries import LOGIN, Registry, digest, layer, wheel_as_layer
from tests.support.rentals import podguard_json

pytestmark = pytest.mark.xdist_group("registry")
OLD, NEW = torch_files(), torch_files("2.9.1+cu128", "sm_90 sm_120")


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with contextlib.closing(
        Registry(tmp_path_factory.mktemp("registry"), password=False)
    ) as started:
        yield started


@pytest.fixture(scope="module")
def real_torch():
    """All of the wheel but its gigabyte of kernels, which `make bench` includes."""
    return wheel_as_layer(parts.part("wheels/torch-2.4.1*"), lambda name: "/lib/" not in name)


def test_a_real_wheel_is_read_and_then_remembered(registry, real_torch):
    name = registry.push("lying:torch2.8.0-cu128", [real_torch])
    guessed, read, again = (podguard_json("inspect", name, *how) for how in ([], ["--deep"], []))
    assert (guessed["basis"], guessed["torch"]) == ("guessed", "2.8.0+cu128")
    assert (read["basis"], read["torch"], read["targets"][-1]) == ("read", "2.4.1+cu121", "sm_90")
    assert again == read


@pytest.mark.parametrize("how", ["stored", "helper"])
def test_a_private_image_in_which_a_later_layer_replaces_torch(
    tmp_path, monkeypatch, real_torch, how
):
    with contextlib.closing(Registry(tmp_path, password=True)) as private:
        name = private.push("team/job:1", [real_torch, layer(NEW)])
        assert "wants a login" in learn(name).warnings[0]
        answer = json.dumps({"Username": LOGIN[0], "Secret": LOGIN[1]})
        stored = {
            "auths": {private.host: {"auth": base64.b64encode(":".join(LOGIN).encode()).decode()}}
        }
        config = stored if how == "stored" else {"credHelpers": {private.host: "test"}}
        helper = f"#!/bin/sh\ngrep -q {private.host} && echo '{answer}'"
        write(
            {".docker/config.json": json.dumps(config), "docker-credential-test": helper},
            Path.home(),
        )
        (Path.home() / "docker-credential-test").chmod(0o755)
        monkeypatch.setenv("PATH", f"{Path.home()}:{os.environ['PATH']}")
        facts = learn(name, deep=True)
        assert (facts.build.torch, facts.private) == ("2.9.1+cu128", True)
        assert f"GET /v2/team/job/blobs/{digest(real_torch)}" not in private.log.read_text()


@pytest.mark.parametrize(
    ("layers", "torch"),
    [
        ([layer(OLD), layer({".wh.torch": ""})], None),
        ([layer(OLD), layer({".wh..wh..opq": "", "other.py": ""})], None),
        ([layer(OLD), layer({"torch/.wh..wh..opq": "", **NEW})], "2.9.1+cu128"),
        ([layer(OLD), layer({".wh.local": ""}, "usr")], None),
        (
            [
                layer(OLD, compress=zstd.compress),
                layer({"x": ""}, "app", bytes),
                gzip.compress(b""),
            ],
            "2.4.1+cu124",
        ),
        (
            [layer(OLD, compress=lambda tar: gzip.compress(tar[:700]) + gzip.compress(tar[700:]))],
            "2.4.1+cu124",
        ),
        ([layer(NEW, "opt/venv/lib/python3.12/site-packages"), layer(OLD)], "2.9.1+cu128"),
    ],
    ids=["whiteout", "opaque", "replaced", "parent", "zstd", "members", "venv-on-path"],
)
def test_layers_add_up_as_in_a_container(registry, layers, torch):
    name = registry.push("layers:1", layers, Env=["PATH=/opt/venv/bin:/usr/local/bin:/usr/bin"])
    assert learn(name, deep=True).build.torch == torch


def test_extensions_are_read_even_when_too_large_for_memory(registry):
    large = binaries.elf({".data": bytes(20 << 20), ".nv_fatbin": binaries.container("sm_80") * 3})
    files = {"flash/_C.so": large, **NEW, "torchvision/_C.so": binaries.cuda_library("sm_90")}
    libraries = learn(registry.push("extensions:1", [layer(files)]), deep=True).build.libraries
    found = [(lib.package, lib.containers) for lib in libraries]
    assert found == [("flash", ((("sm_80",), 3),)), ("torchvision", ((("sm_90",), 1),))]


@pytest.mark.heavy
def test_a_large_library_reads_in_a_layer_as_it_does_on_disk(registry, tmp_path):
    """This one is built with `-rdc`, so not every container in it is a part."""
    name = "bitsandbytes/libbitsandbytes_cuda124.so"
    path = parts.from_wheel("bitsandbytes-0.45.0*linux", name, tmp_path)
    files = {name: Path(path).read_bytes(), **NEW}
    image = registry.push("relocatable:1", [layer(files, compress=bytes)])
    (found,) = learn(image, deep=True).build.libraries
    on_disk = read_library(path)
    assert on_disk.objects
    assert found._replace(path=path, package="", names=(), place="") == on_disk


def test_a_corrupt_layer_is_an_error_and_not_an_empty_image(registry):
    with pytest.raises(UnreadableImageError, match="corrupt"):
        learn(
            registry.push("corrupt:1", [layer({"big": os.urandom(9000), **OLD})[:5000]]), deep=True
        )


def test_the_index_the_driver_floor_and_the_history(registry):
    history = ["RUN |1 V=2.6.0 /bin/sh -c pip install torch==${V} --index-url https://x/whl/cu126"]
    env = ["NVIDIA_REQUIRE_CUDA=cuda>=12.9 brand=tesla,driver>=535,driver<536"]
    name = registry.push(
        "multi:torch2.8.0-cu128", [layer({})], ("arm64", "amd64"), history, Env=env
    )
    facts = learn(name)
    assert (facts.cpu, facts.required_cuda, facts.build.torch) == ("x86_64", (12, 9), "2.6.0+cu126")
    assert learn(name, cpu="aarch64").cpu == "aarch64"
    with pytest.raises(NoSuchImageError):
        learn(f"{registry.host}/multi:absent")


def test_a_token_is_fetched_and_does_not_follow_a_redirect(registry, serve):
    registry.push("public:1", [layer(OLD)])
    shown_to_storage = []

    def from_registry(request):
        url = f"http://{registry.host}{request.path}"
        return (
            200,
            {},
            urllib3.request("GET", url, headers={"Accept": request.headers["Accept"]}).data,
        )

    def storage(request):
        shown_to_storage.append(request.headers["Authorization"])
        return from_registry(request)

    def front(request):
        if request.path.startswith("/token?") and "repository%3Apublic%3Apull" in request.path:
            return 200, {}, b'{"token": "t"}'
        if request.headers["Authorization"] != "Bearer t":
            return 401, {"WWW-Authenticate": f'Bearer realm="{url}/token",service="s"'}, b""
        is_blob = "/blobs/" in request.path
        return (
            (307, {"Location": elsewhere + request.path}, b"")
            if is_blob
            else from_registry(request)
        )

    url, elsewhere = serve(front), serve(storage)
    facts = learn(f"{urlsplit(url).netloc}/public:1", deep=True)
    assert facts.build.torch == "2.4.1+cu124"
    assert facts.private is False
    assert shown_to_storage == [None, None]


def test_a_rate_limited_registry_leaves_a_guess_and_a_warning(serve):
    host = urlsplit(serve(lambda _: (429, {"Retry-After": "9999"}, b""))).netloc
    answer = podguard_json(
        "inspect", f"{host}/pytorch:2.4.1-cuda12.4-cudnn9-runtime", "--gpu", "a40"
    )
    assert (answer["verdict"], answer["basis"]) == ("warn", "guessed")
    assert "rate-limiting" in answer["findings"][0]["message"]


@pytest.mark.parametrize(
    ("name", "torch"),
    [
        ("runpod/pytorch:1.0.2-cu1281-torch280-ubuntu2404", "2.8.0+cu128"),
        ("runpod/pytorch:2.1.0-cu1320-torch280-ubuntu2404", "2.8.0+cu129"),
        ("runpod/pytorch:1.0.3-cu1300-torch260-ubuntu2204", "2.6.0+cu126"),
        ("runpod/pytorch:1.1.0-cu1281-torch2130-ubuntu2404", "2.13.0+cu129"),
        ("runpod/pytorch:2.2.0-cu1320-torch2150-ubuntu2404", "2.15.0+cu132"),
        ("runpod/pytorch:2.2.0-cu1320-torch2990-ubuntu2404", None),
        ("runpod/pytorch:2.4.0-py3.11-cuda12.4.1-devel-ubuntu22.04", "2.4.0+cu124"),
        ("runpod/pytorch:2.4.0-py3.10-rocm6.1.0-ubuntu22.04", "2.4.0+rocm6.1"),
        ("pytorch/pytorch:2.7.1-cuda12.8-cudnn9-runtime", "2.7.1+cu128"),
        ("nvcr.io/nvidia/pytorch:24.10-py3", None),
        ("nvidia/cuda:12.4.1-devel-ubuntu22.04", None),
    ],
)
def test_what_a_tag_suggests(name, torch):
    guessed = guess.guess_build(Reference.parse(name), None)
    assert (guessed and guessed[0].torch) == torch
