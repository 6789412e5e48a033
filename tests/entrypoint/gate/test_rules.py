"""Which code runs on which GPU and driver."""

import pytest

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.gate.facts import Build, Driver, Gpu, Library, Needs
from podguard_entrypoint.gate.report import Finding, conclude
from podguard_entrypoint.gate.rules.compatibility import judge_build
from podguard_entrypoint.gate.rules.fit import Fit, Loader, Machine, best_fit
from podguard_entrypoint.gate.tables import cuda, gpus, torch_builds


def judge(build, arch, driver=None, needs=None, env=None):
    env = env or {}
    machine = Machine(Gpu(arch, arch), driver or Driver(), Loader.from_env(env))
    return conclude(judge_build(build, machine, needs or Needs(), env))


def torch(targets, cuda=(12, 8), **more):
    return Build("2.8.0", cuda, targets=tuple(targets.split()), **more)


def library(name, *containers, **more):
    package = name.partition("/")[0]
    lists = tuple((tuple(targets.split()), 1) for targets in containers)
    return Library(name, lists, package=package, names=(package,), **more)


def with_libraries(*libraries):
    return torch("sm_70 sm_80 sm_90 sm_100 sm_120", libraries=libraries)


def using(*packages):
    return Needs(frozenset(packages))


@pytest.mark.parametrize(
    ("target", "runs_on", "not_on"),
    [
        ("sm_86", "sm_86 sm_88 sm_89", "sm_80 sm_90"),
        ("sm_70", "sm_70 sm_75", "sm_61 sm_80"),
        ("sm_100", "sm_100 sm_103 sm_107", "sm_101 sm_110 sm_120"),
        ("sm_120", "sm_120 sm_121", "sm_100"),
        ("sm_100a", "sm_100", "sm_103"),
        ("sm_100f", "sm_100 sm_103", "sm_120"),
        ("sm_101", "sm_101 sm_110", "sm_103"),
        ("sm_50", "sm_50 sm_52", "sm_53"),
        ("sm_53", "sm_53", "sm_52"),
        ("sm_72", "sm_72", "sm_75"),
        ("sm_87", "sm_87", "sm_89"),
        ("compute_80", "sm_80 sm_90 sm_120", "sm_75"),
        ("compute_120", "sm_121", "sm_100"),
        ("compute_90a", "sm_90", "sm_100"),
        ("compute_101f", "sm_110", "sm_103"),
        ("gfx1030", "gfx1030", "gfx1031 sm_80"),
        ("gfx90a:xnack-", "gfx90a gfx90a:xnack-", "gfx90a:xnack+"),
        ("gfx10-3-generic", "gfx1030 gfx1036", "gfx1100"),
        ("gfx9-generic", "gfx906 gfx90c", "gfx908 gfx90a"),
    ],
)
def test_a_target_serves_these_gpus(target, runs_on, not_on):
    assert all(best_fit([target], arch)[0] >= Fit.PTX for arch in runs_on.split())
    assert all(best_fit([target], arch)[0] == Fit.NONE for arch in not_on.split())


@pytest.mark.parametrize(
    ("build", "arch", "driver", "env", "verdict", "blame"),
    [
        (torch("sm_86"), "sm_89", "525.60.13", {}, "pass", None),
        (torch("sm_86"), "sm_86", "520", {}, "fail", "driver"),
        (torch("sm_86", (13, 0)), "sm_86", "570.195.03", {}, "fail", "driver"),
        (torch("sm_80", (11, 8)), "sm_80", "450.51.05", {}, "fail", "driver"),
        (torch("sm_80", (11, 8)), "sm_80", "450.80.02", {}, "pass", None),
        (torch("sm_70", (10, 2)), "sm_70", "418.39", {}, "fail", "driver"),
        (torch("compute_80"), "sm_90", "12.8", {}, "warn", None),
        (torch("compute_80"), "sm_90", "12.4", {}, "fail", "driver"),
        (torch("sm_80"), "sm_87", "", {}, "warn", None),
        (torch("sm_80", (13, 2)), "sm_87", "", {}, "pass", None),
        (torch("sm_120"), "sm_121", "", {}, "warn", None),
        (torch("sm_86"), "sm_86", "", {"CUDA_FORCE_PTX_JIT": "1"}, "fail", "config"),
        (
            torch("sm_86"),
            "sm_86",
            "",
            {"CUDA_FORCE_PTX_JIT": "0", "CUDA_FORCE_JIT": "1"},
            "pass",
            None,
        ),
        (torch("compute_80"), "sm_90", "", {"CUDA_DISABLE_JIT": "1"}, "fail", "config"),
        (torch("sm_86"), "gfx942", "", {}, "fail", "gpu"),
        (torch("gfx942", (), rocm=(7, 2)), "sm_90", "", {}, "fail", "gpu"),
        (
            torch("gfx1030", (), rocm=(7, 2)),
            "gfx1031",
            "",
            {"HSA_OVERRIDE_GFX_VERSION": "10.3.0"},
            "warn",
            None,
        ),
        (
            torch("gfx942", (), rocm=(7, 2)),
            "gfx942",
            "",
            {"HSA_OVERRIDE_GFX_VERSION": "10.3.0"},
            "fail",
            "config",
        ),
        (
            torch("gfx906 gfx942", (), rocm=(7, 2), blas_targets=("gfx942",)),
            "gfx906",
            "",
            {},
            "fail",
            "gpu",
        ),
        (torch("", (), cpu_only=True), "sm_86", "", {}, "fail", "image"),
        (torch(""), "sm_86", "", {}, "unknown", None),
        (torch("sm_70", components={"cudnn": "9.11.0"}), "sm_70", "", {}, "warn", None),
        (torch("sm_70", components={"cudnn": "9.10.2"}), "sm_70", "", {}, "pass", None),
        (torch("sm_120", components={"cudnn": "9.5.1"}), "sm_120", "", {}, "warn", None),
        (torch("sm_80", confidence="unconfirmed"), "sm_90", "", {}, "warn", None),
    ],
)
def test_a_build_on_a_machine(build, arch, driver, env, verdict, blame):
    report = judge(build, arch, cuda.parse_driver(driver) if driver else None, env=env)
    assert (report.verdict, report.blame) == (verdict, blame)


def test_the_libcuda_that_loads_counts_and_not_the_hosts_version():
    compat = Driver((13, 0), "535.183.01", "/usr/local/cuda/compat/libcuda.so.1")
    assert judge(torch("sm_90", (13, 0)), "sm_90", compat).verdict == "pass"


def test_an_old_triton_matters_only_to_a_job_that_uses_it():
    build = torch("sm_100", (13, 0), components={"triton": "3.5.0"})
    compiles = Needs(features=frozenset({"triton"}))
    assert judge(build, "sm_103").verdict == "pass"
    assert judge(build, "sm_103", needs=compiles).verdict == "warn"
    assert judge(build, "sm_103", needs=compiles, env={"TRITON_PTXAS_PATH": "x"}).verdict == "pass"


def test_an_extension_fails_the_gate_only_if_the_job_needs_it():
    build = with_libraries(library("torchvision/_C.so", "sm_80 sm_90"))
    assert judge(build, "sm_120").verdict == "warn"
    assert judge(build, "sm_120", needs=using("torchvision")).blame == "gpu"
    assert judge(build, "sm_90", needs=using("torchvision")).verdict == "pass"


def test_a_library_is_judged_by_container_and_not_by_their_union():
    build = with_libraries(library("ops/_C.so", "sm_80", "sm_80 sm_120"))
    (finding,) = [
        f for f in judge(build, "sm_120", needs=using("ops")).findings if f.status == "warn"
    ]
    assert "1 of its 2 parts" in finding.message


def test_only_the_variant_that_matches_torchs_cuda_counts():
    old, current = (f"bnb/libbitsandbytes_cuda{n}.so" for n in (118, 128))
    build = with_libraries(
        library(old, "sm_80"), library(current, "sm_120"), library("bnb/lib_rocm70.so", "gfx942")
    )
    assert judge(build, "sm_120", needs=using("bnb")).verdict == "pass"
    assert judge(build, "sm_80", needs=using("bnb")).verdict == "fail"


def test_a_fast_path_for_one_card_is_no_noise_on_another():
    build = with_libraries(
        library("vllm/_C.abi3.so", "sm_80 sm_90"), library("vllm/_fa3.so", "sm_90a")
    )
    assert judge(build, "sm_80", needs=using("vllm")).verdict == "pass"


def test_an_extensions_own_ptx_version_and_compression_meet_the_driver():
    driver = cuda.parse_driver("12.2")
    ptx = with_libraries(library("ops/_C.so", "compute_80", ptx_isa=(8, 7)))
    packed = with_libraries(library("ops/_C.so", "sm_90", zstd=True))
    assert judge(ptx, "sm_90", driver, using("ops")).blame == "driver"
    assert judge(packed, "sm_90", driver, using("ops")).verdict == "warn"


def test_what_could_not_be_checked_is_never_a_pass():
    skipped = Finding("architecture", "skipped", "")
    assert conclude([Finding("gpu", "pass", ""), skipped]).exit_code == 89


@pytest.mark.parametrize(
    ("text", "arch"),
    [
        *[
            (text, "sm_89")
            for text in ("4090", "rtx-4090", "RTX4090", "l40s", "L4", "RTX 6000Ada", "8.9")
        ],
        *[(text, "sm_86") for text in ("a10", "A1000", "a400", "3080ti", "NVIDIA  RTX A4500")],
        ("a100", "sm_80"),
        ("t400", "sm_75"),
        ("P1000", "sm_61"),
        ("NVIDIA B300 SXM6 AC MIG 1g.34gb", "sm_103"),
        ("RTX PRO 4000", "sm_120"),
        ("AMD Instinct MI300X OAM", "gfx942"),
        ("gfx906", "gfx906"),
    ],
)
def test_gpus_are_found_by_the_names_that_people_type(text, arch):
    assert gpus.resolve(text).arch == arch


def test_every_model_is_found_by_its_own_name():
    assert all(gpus.resolve(model.name).arch == model.arch for model in gpus.models())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rtx 6000", "ambiguous.*Ada"),
        ("blackwell", "ambiguous"),
        ("h1000", "did you mean H100"),
        ("4900", "RTX 4090"),
    ],
)
def test_unclear_names_get_choices(text, message):
    with pytest.raises(UsageError, match=message):
        gpus.resolve(text)


@pytest.mark.parametrize(
    "version", ["2.99.0", "2.4.7", "2.4.1+cu999", "2.9.0.dev20250101+cu128", "2.5.0a0"]
)
def test_a_build_that_the_table_lacks_is_unknown(version):
    assert torch_builds.lookup(version, "linux-x86_64") is None


def test_ptx_that_is_newer_than_the_table_needs_the_newest_driver():
    assert cuda.level_for_ptx((99, 0)) == max(cuda.levels())
