"""Reading targets from binaries: made by nvcc, shipped in real wheels, and damaged."""

import io
import random
import re
import struct
import tracemalloc
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from podguard_entrypoint.gate.binaries import offload as decompress
from podguard_entrypoint.gate.binaries import read_library, read_stream
from podguard_entrypoint.gate.probes.native_code import read_program
from tests.support import binaries, parts, run, write

MEMORY_CAP = 32 << 20
SAMPLES = {
    "cuda": binaries.cuda_library("sm_80 sm_90a compute_90", "sm_80"),
    "amd": binaries.elf({".hip_fatbin": binaries.bundle("gfx90a:xnack- gfx942") * 2}),
    "packed": binaries.elf({".hip_fatbin": binaries.compressed_bundle("gfx1100", 3) * 2}),
}


def read(data):
    return read_stream(io.BytesIO(data), len(data), "sample")


def listed_by_cuobjdump(path):
    cubins = run(parts.cuda_tool("cuobjdump"), "--list-elf", path).stdout
    ptx = run(parts.cuda_tool("cuobjdump"), "--list-ptx", path).stdout
    return Counter(
        [f"sm_{n}" for n in re.findall(r"sm_(\d+)[af]?\.cubin", cubins)]
        + [f"compute_{n}" for n in re.findall(r"sm_(\d+)[af]?\.ptx", ptx)]
    )


def counted(library):
    return Counter(t.rstrip("af") for names, count in library.containers for t in names * count)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "targets", ["sm_75", "compute_80", "sm_90a compute_90a", "sm_100f", "sm_86 sm_120 compute_120"]
)
def test_reads_what_nvcc_made_and_agrees_with_cuobjdump(targets):
    flags = [f"-gencode=arch=compute_{t.partition('_')[2]},code={t}" for t in targets.split()]
    binary = parts.nvcc("kernel.o", "-c", *flags)
    library = read_library(str(binary))
    assert library.containers == ((tuple(targets.split()), 1),)
    assert counted(library) == listed_by_cuobjdump(binary)


@pytest.mark.heavy
def test_follows_a_program_to_the_library_that_has_its_kernels():
    parts.nvcc(
        "libkernels.so", "-shared", "-Xcompiler=-fPIC", "-gencode=arch=compute_75,code=sm_75"
    )
    write({"main.c": "int main(void) { return 0; }"})
    run(
        "cc", "main.c", "-o", "main", "-L.", "-Wl,--no-as-needed", "-lkernels", "-Wl,-rpath,$ORIGIN"
    )
    (library,) = read_program("./main")
    assert library.path.endswith("libkernels.so")
    assert library.common_targets == ("sm_75",)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("wheel", "name", "total", "commonest"),
    [
        (
            "torch-1.3.1",
            "torch/lib/libtorch.so",
            831,  # not counting two empty ones, and 331 from before device linking
            "sm_37 sm_50 sm_60 sm_61 sm_70 sm_75 compute_37",
        ),
        (
            "torch-2.4.1",
            "torch/lib/libtorch_cuda.so",
            337,
            "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90",
        ),
        (
            "torchvision",
            "torchvision/_C_stable.so",
            7,
            "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120",
        ),
        ("xformers", "xformers/_C.so", 19, "sm_60 sm_70 sm_75 sm_80 sm_90a compute_60 compute_80"),
    ],
)
def test_reads_real_wheels(wheel, name, total, commonest, tmp_path):
    path = parts.from_wheel(wheel, name, tmp_path)
    library = read_library(path)
    assert sum(count for _, count in library.containers) == total
    assert library.containers[0][0] == tuple(commonest.split())
    if total < 20:  # cuobjdump takes minutes and gigabytes for torch
        ours, theirs = counted(library), listed_by_cuobjdump(path)
        # In a library made by CUDA 12, this cuobjdump gives up at the first sm_90a cubin.
        assert ours == theirs or (wheel == "xformers" and theirs and not theirs - ours)
    (tmp_path / name).unlink()


@pytest.mark.heavy
def test_the_extras_in_some_of_torchs_containers_are_not_its_targets():
    library = read_library(
        str(parts.part("cuda-torch/lib/*/site-packages/torch/lib/libtorch_cuda.so"))
    )
    assert sum(count for _, count in library.containers) == 475
    assert " ".join(library.common_targets) == "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"
    assert any("sm_121a" in names for names, _ in library.containers)


@pytest.mark.heavy
def test_a_windows_library_reads_like_its_linux_twin(tmp_path):
    stem = "bitsandbytes/libbitsandbytes_cuda124"
    windows = read_library(parts.from_wheel("bitsandbytes-0.45.0*win", f"{stem}.dll", tmp_path))
    linux = read_library(parts.from_wheel("bitsandbytes-0.45.0*linux", f"{stem}.so", tmp_path))
    assert {"sm_50", "sm_90"} <= set(windows.common_targets)
    assert windows.common_targets == linux.common_targets


@pytest.mark.heavy
@pytest.mark.parametrize("rocm", ["64", "71"])
def test_reads_real_zstd_bundles(rocm, tmp_path):
    name = f"bitsandbytes/libbitsandbytes_rocm{rocm}.so"
    library = read_library(parts.from_wheel("bitsandbytes-0.50.2", name, tmp_path))
    assert {"gfx90a", "gfx942", "gfx1100"} <= set(library.common_targets)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_reads_every_version_of_compressed_bundle(version):
    section = (
        binaries.compressed_bundle("gfx942", version)
        + bytes(5)
        + binaries.compressed_bundle("gfx11-generic", version)
    )
    assert read(binaries.elf({".hip_fatbin": section})).containers == (
        (("gfx942",), 1),
        (("gfx11-generic",), 1),
    )


def test_without_a_zstd_decoder_it_says_so(monkeypatch):
    def no_decoder(*_):
        raise decompress.NoDecoderError

    monkeypatch.setattr(decompress, "_zstd", no_decoder)
    packed = bytearray(binaries.compressed_bundle("gfx942", 2))
    packed[6] = 1
    assert "no zstd decoder" in read(binaries.elf({".hip_fatbin": bytes(packed)})).problem


def test_code_before_device_linking_does_not_count():
    sections = {
        "__nv_relfatbin": binaries.container("sm_89"),
        ".nv_fatbin": binaries.container("sm_80"),
    }
    assert read(binaries.elf(sections)).containers == ((("sm_80",), 1),)


@pytest.mark.parametrize("data", [b"", b"#!/bin/sh\n", binaries.elf({".text": b"code"})])
def test_a_file_without_gpu_code_is_not_a_library(data):
    assert read(data) is None


@pytest.mark.parametrize("sample", SAMPLES)
def test_every_truncation_could_not_be_read(sample):
    data = SAMPLES[sample]
    for length in range(6, len(data)):
        assert read(data[:length]).problem.startswith("could not read")


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.sets(
            st.from_regex(r"(sm|compute)_[1-9][0-9]{1,2}[af]?", fullmatch=True),
            min_size=1,
            max_size=8,
        ),
        min_size=1,
        max_size=8,
    )
)
def test_containers_are_never_merged(lists):
    library = read(binaries.cuda_library(*map(" ".join, lists)))
    found = {frozenset(names): n for names, n in library.containers}
    assert found == Counter(map(frozenset, lists))


@pytest.mark.parametrize("sample", SAMPLES)
def test_fuzzed_files_neither_crash_nor_take_much_memory(sample):
    chance, unreadable = random.Random(sample), 0
    extremes = [struct.pack("<Q", n) for n in (0, 1, 2**16 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1)]
    tracemalloc.start()
    try:
        for _ in range(3000):
            data = bytearray(SAMPLES[sample])
            for _ in range(chance.randint(1, 4)):
                patch = chance.choice([*extremes, bytes([chance.randrange(256)])])[
                    : chance.choice([2, 4, 8])
                ]
                at = chance.randrange(6, len(data) - 8)
                data[at : at + len(patch)] = patch
            library = read(bytes(data))
            unreadable += bool(library and library.problem)
        assert tracemalloc.get_traced_memory()[1] < MEMORY_CAP
    finally:
        tracemalloc.stop()
    assert unreadable > 500
