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

from podguard_entrypoint.gate.binaries import decoders, read_library, read_stream
from podguard_entrypoint.gate.probes.native_code import read_program
from tests.support import binaries, parts, run, write
from tests.support.machines import card, environment, gate

MEMORY_CAP = 32 << 20
SAMPLES = {
    "cuda": binaries.cuda_library("sm_80 sm_90a compute_90", "sm_80"),
    "relocatable": binaries.elf(
        {
            "__nv_relfatbin": binaries.container("sm_80 compute_80", flags=0x2000) * 2,
            ".nv_fatbin": binaries.container("sm_80", flags=0x2000),
        }
    ),
    "amd": binaries.elf({".hip_fatbin": binaries.bundle("gfx90a:xnack- gfx942") * 2}),
    "packed": binaries.elf({".hip_fatbin": binaries.compressed_bundle("gfx1100", 3) * 2}),
}


def read(data):
    return read_stream(io.BytesIO(data), len(data), "sample")


def no_decoder(*_):
    raise decoders.NoDecoderError


def listed_by_cuobjdump(path, *options):
    cubins = run(parts.cuda_tool("cuobjdump"), *options, "--list-elf", path).stdout
    ptx = run(parts.cuda_tool("cuobjdump"), *options, "--list-ptx", path).stdout
    return Counter(
        [f"sm_{n}" for n in re.findall(r"sm_(\d+)[af]?\.cubin", cubins)]
        + [f"compute_{n}" for n in re.findall(r"sm_(\d+)[af]?\.ptx", ptx)]
    )


def cubins_with_kernels(path):
    """Count the cubins in which cuobjdump finds a function, and all of them."""
    text = run(parts.cuda_tool("cuobjdump"), "--dump-resource-usage", path).stdout
    cubins = re.findall(r"Fatbin elf code:\s+=+\s+arch = (sm_\d+)(.*?)(?=Fatbin|\Z)", text, re.S)
    return Counter(arch for arch, usage in cubins if "Function" in usage), len(cubins)


def counted(library, lists=None):
    return Counter(t.rstrip("af") for names, n in lists or library.containers for t in names * n)


def verdict_on(binary, gpu, *arguments):
    from tests.support.asking import ask  # the other Pythons have no launcher

    answer = ask("inspect", f"./{binary}", "--gpu", gpu, *arguments)
    return answer["verdict"], " ".join(finding["message"] for finding in answer["findings"])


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
@pytest.mark.parametrize("options", [(), ("-Xfatbin=-compress-all",), ("-G",)])
def test_the_linkers_stub_is_no_part_of_a_program(options):
    program = parts.nvcc("program", "-arch=sm_80", *options)
    assert cubins_with_kernels(program) == ({"sm_80": 1}, 2)
    assert read_library(str(program)).containers == ((("sm_80", "compute_80"), 1),)
    verdict, text = verdict_on(program, "H100")
    assert (verdict, "only by compiling compute_80" in text) == ("warn", True), text


@pytest.mark.heavy
@pytest.mark.parametrize("code", ["sm_90", "compute_90"])
def test_a_source_without_kernels_does_not_make_a_program_fit(code):
    write({"host.cu": "__device__ int variable; int on_the_host() { return 1; }"})
    run(parts.cuda_tool("nvcc"), "-c", "host.cu", f"-gencode=arch=compute_90,code={code}")
    program = parts.nvcc("program", "host.o", "-gencode=arch=compute_80,code=sm_80")
    assert code in listed_by_cuobjdump(program)
    assert verdict_on(program, "H100")[0] == "fail"


@pytest.mark.heavy
@pytest.mark.parametrize(
    "name",
    [
        "xformers==0.0.35/xformers/_C.so",  # its PTX is compressed with LZ4
        "torchao==0.18.0/torchao/_C_cutlass_90a.abi3.so",
    ],
)
def test_the_parts_of_a_real_library_are_those_in_which_cuobjdump_finds_kernels(name):
    path = parts.part(f"packages/{name}")
    theirs, all_cubins = cubins_with_kernels(path)
    ours = counted(read_library(str(path)))
    assert theirs.total() < all_cubins
    assert {target: n for target, n in ours.items() if target.startswith("sm_")} == theirs


@pytest.mark.heavy
def test_a_part_that_cannot_be_unpacked_counts(monkeypatch):
    program = parts.nvcc("program", "-arch=sm_80", "-Xfatbin=-compress-all")
    monkeypatch.setattr(decoders, "zstd", no_decoder)
    assert counted(read_library(str(program))) == listed_by_cuobjdump(program)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "options",
    [
        "-arch=sm_80",
        "-arch=sm_80 -Xlinker=--strip-all",
        "-arch=sm_80 -shared -Xcompiler=-fPIC",
        "-gencode=arch=compute_80,code=compute_80",  # NVIDIA's device runtime joins the objects
    ],
)
def test_relocatable_code_runs_on_a_newer_card_through_its_ptx(options):
    binary = parts.nvcc("program", "-rdc=true", *options.split())
    library = read_library(str(binary))
    assert "compute_80" not in listed_by_cuobjdump(binary)
    assert counted(library, library.objects) == (
        listed_by_cuobjdump(binary, "--all-fatbin") - listed_by_cuobjdump(binary)
    )
    verdict, text = verdict_on(binary, "H100")
    assert (verdict, "only by compiling compute_80" in text) == ("warn", True), text
    assert verdict_on(binary, "T4")[0] == "fail"


@pytest.mark.heavy
def test_the_gate_links_relocatable_code_again_only_where_the_driver_would():
    parts.nvcc("program", "-rdc=true", "-arch=sm_80")
    arguments = ("--python", environment("env", {}), "--static", "--require", "./program")
    assert gate(*arguments, env=card(90, cuda="13.0")).exit_code == 0
    assert gate(*arguments, env=card(90, cuda="12.8")).exit_code == 81
    without_jit = card(90, cuda="13.0") | {"CUDA_DISABLE_PTX_JIT": "1"}
    assert gate(*arguments, env=without_jit).json["blame"] == "config"


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("other", "verdict"),
    [
        ("-rdc=true -gencode=arch=compute_80,code=sm_80", "fail"),
        ("-rdc=true -gencode=arch=compute_80,code=[sm_80,lto_80]", "fail"),
        (
            "-rdc=true -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=sm_90",
            "warn",
        ),
    ],
)
def test_linking_again_takes_ptx_or_a_cubin_from_every_object(other, verdict):
    parts.nvcc("other.o", "-c", *other.split())
    program = parts.nvcc("program", "other.o", "-rdc=true", "-arch=sm_80")
    assert [verdict_on(program, gpu)[0] for gpu in ("A100", "H100", "B200")] == [
        "pass",
        verdict,
        "fail",
    ]


@pytest.mark.heavy
def test_the_objects_ptx_does_nothing_for_an_ordinary_part_beside_them():
    parts.nvcc("other.o", "-c", "-gencode=arch=compute_80,code=sm_80")
    program = parts.nvcc("program", "other.o", "-rdc=true", "-arch=sm_80")
    assert "in 1 of its 2 parts" in verdict_on(program, "H100")[1]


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
            707,  # not counting 126 without kernels, and 331 from before device linking
            "sm_37 sm_50 sm_60 sm_61 sm_70 sm_75 compute_37",
        ),
        (
            "torch-2.4.1",
            "torch/lib/libtorch_cuda.so",
            302,
            "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90",
        ),
        (
            "torchvision",
            "torchvision/_C_stable.so",
            7,
            "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120",
        ),
        ("xformers", "xformers/_C.so", 16, "sm_60 sm_70 sm_75 sm_80 sm_90a compute_60 compute_80"),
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
    assert sum(count for _, count in library.containers) == 434
    assert " ".join(library.common_targets) == "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"
    assert any("sm_121a" in names for names, _ in library.containers)


@pytest.mark.heavy
def test_a_windows_library_reads_like_its_linux_twin(tmp_path):
    stem = "bitsandbytes/libbitsandbytes_cuda124"
    windows = read_library(parts.from_wheel("bitsandbytes-0.45.0*win", f"{stem}.dll", tmp_path))
    linux = read_library(parts.from_wheel("bitsandbytes-0.45.0*linux", f"{stem}.so", tmp_path))
    assert {"sm_50", "sm_90"} <= set(windows.common_targets)
    assert windows.common_targets == linux.common_targets
    assert "compute_90" in windows.objects[0][0]
    assert (windows.linked, windows.objects) == (linux.containers, linux.objects)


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
    monkeypatch.setattr(decoders, "zstd", no_decoder)
    packed = bytearray(binaries.compressed_bundle("gfx942", 2))
    packed[6] = 1
    assert "no zstd decoder" in read(binaries.elf({".hip_fatbin": bytes(packed)})).problem


def test_code_before_device_linking_is_no_part_of_its_own():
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
