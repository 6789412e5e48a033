"""`inspect` and `recommend`."""

import io
import random
import re
import shutil
import tracemalloc
import zipfile
from pathlib import Path

import pytest

from podguard.offline.inspection import read_wheel
from podguard_entrypoint.errors import UnreadableBinaryError
from podguard_entrypoint.gate.tables import gpus
from tests.support import binaries, cases, parts, write
from tests.support.asking import ask
from tests.support.machines import environment, torch_files
from tests.support.rentals import podguard

BLACKWELLS = [
    "RTX PRO 4000 Blackwell",
    "RTX PRO 4500 Blackwell",
    "RTX PRO 6000 Blackwell",
    "RTX 5090",
    "B200",
]


@pytest.mark.parametrize("case", cases("pairs"), ids=lambda case: case["gpu"])
def test_pairs_from_the_field(case):
    driver = ["--driver", case["driver"]] if case["driver"] else []
    answer = ask(
        "inspect", case["target"], "--gpu", case["gpu"], "--platform", case["platform"], *driver
    )
    assert gpus.resolve(case["gpu"]).arch == case["arch"]
    assert answer["verdict"] in case["verdicts"]


@pytest.mark.parametrize(
    ("target", "gpu", "verdict", "words"),
    [
        *[
            ("torch==2.4.1+cu124", gpu, "fail", "pip install torch==2.16.0+cu132")
            for gpu in BLACKWELLS
        ],
        *[("torch==2.4.1+cu124", gpu, "pass", "") for gpu in ("A40", "H100", "RTX 4090")],
        ("torch==2.14.0+rocm7.2", "RX 6700 XT", "fail", "HSA_OVERRIDE_GFX_VERSION=10.3.0"),
        ("torch==2.14.0+rocm7.2", "MI300X", "pass", ""),
        ("torch==2.14.0+rocm7.14", "gfx906", "fail", "rocm7.2"),
        ("torch==2.99.0", "A40", "unknown", "no torch 2.99.0"),
        ("8.0;9.0+PTX", "B200", "warn", "compute_90"),
    ],
)
def test_verdicts(target, gpu, verdict, words):
    answer = ask("inspect", target, "--gpu", gpu)
    assert answer["verdict"] == verdict, answer["text"]
    assert words in answer["text"]


def test_the_real_torch_1_3_1_wheel():
    wheel = parts.part("wheels/torch-1.3.1*")
    answers = [ask("inspect", wheel, "--gpu", gpu) for gpu in ("Tesla K40c", "Tesla K80")]
    verdicts = [(answer["verdict"], answer["basis"]) for answer in answers]
    assert verdicts == [("fail", "read"), ("pass", "read")]


def test_a_real_extension_wheel_reaches_blackwell_only_through_ptx():
    assert ask("inspect", parts.part("wheels/xformers*"), "--gpu", "5090")["verdict"] == "warn"


def test_the_modules_of_a_wheel_are_weighed_together():
    general = binaries.cuda_library(*["sm_75 sm_80"] * 4)
    with zipfile.ZipFile(name := "awq_kernels-1-cp311-cp311-linux_x86_64.whl", "w") as wheel:
        wheel.writestr("awq_ext.so", general)
        wheel.writestr("awq_v2_ext.so", binaries.cuda_library("sm_80"))
    partly, not_at_all = (ask("inspect", name, "--gpu", gpu) for gpu in ("T4", "V100"))
    assert (partly["exit_code"], not_at_all["exit_code"]) == (0, 80)
    assert "a build of awq-kernels" in not_at_all["text"].replace("_", "-")


def wheel_with(library):
    with zipfile.ZipFile(
        name := "novel-1-py3-none-linux_x86_64.whl", "w", zipfile.ZIP_DEFLATED
    ) as wheel:
        wheel.writestr("novel/ops/_C.so", library)
    return Path(name)


def large_library():
    return binaries.elf({".nv_fatbin": binaries.container("sm_80"), ".data": bytes(64 << 20)})


def test_a_wheel_is_read_once_and_in_little_memory(monkeypatch):
    wheel, sizes = wheel_with(large_library()), []

    class Counting(io.FileIO):
        def read(self, size=-1):
            sizes.append(len(data := super().read(size)))
            return data

    tracemalloc.start()
    with monkeypatch.context() as patch:
        patch.setattr(
            io, "open", lambda *a, **k: (Counting if a[0] == str(wheel) else open)(*a, **k)
        )
        (library,) = read_wheel(str(wheel)).libraries
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (library.file, library.common_targets) == ("ops/_C.so", ("sm_80",))
    assert sum(sizes) == pytest.approx(wheel.stat().st_size, rel=0.1)
    assert peak < 32 << 20


def test_a_library_that_the_temporary_folder_cannot_hold_is_an_error(monkeypatch):
    nearly_full = shutil.disk_usage(".")._replace(free=1 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    with pytest.raises(UnreadableBinaryError, match=r"takes 67 MB.*set TMPDIR"):
        read_wheel(str(wheel_with(large_library())))


def test_a_damaged_wheel_is_an_error_and_never_gives_other_targets():
    wheel = wheel_with(binaries.cuda_library("sm_80 sm_90"))
    whole, chance, errors = wheel.read_bytes(), random.Random(0), []
    for at in [*range(len(whole))] * 4:
        wheel.write_bytes(whole[:at] + bytes([chance.randrange(256)]) + whole[at + 1 :])
        try:
            found = {library.common_targets for library in read_wheel(str(wheel)).libraries}
        except UnreadableBinaryError as error:
            errors.append(str(error))
        else:
            assert found <= {("sm_80", "sm_90")}
    assert len(errors) > len(whole)
    assert not [error for error in errors if error.endswith(": ")]


def test_libraries_of_one_name_are_listed_with_their_folders():
    done = podguard("inspect", parts.part("packages/sgl-kernel==0.3.21/sgl_kernel"))
    listed = re.findall(r"sgl_kernel \((\S*common_ops)\S*\):", done.stdout)
    assert listed == ["sm100/common_ops", "sm90/common_ops"]


def test_a_vendors_library_is_read_only_where_it_is_named():
    write({"lib/libcublas.so.12": binaries.cuda_library("sm_80")})
    assert "unless you name the file" in ask("inspect", "lib", "--gpu", "A100")["text"]
    assert ask("inspect", "lib/libcublas.so.12", "--gpu", "A100")["verdict"] == "pass"


def test_a_real_binary_is_told_which_gencode_to_add():
    binary = parts.nvcc("program", "-gencode=arch=compute_75,code=sm_75")
    answer = ask("inspect", f"./{binary}", "--gpu", "A100")
    assert (answer["exit_code"], answer["targets"]) == (80, ["sm_75"])
    assert "-gencode arch=compute_80,code=sm_80" in answer["text"]


def test_the_overview_names_the_package_that_is_the_limit():
    vision = {"torchvision/_C.so": binaries.cuda_library("sm_80 sm_90")}
    environment("env", torch_files("2.13.0+cu129", "sm_80 sm_90 sm_120") | vision)
    rows = {
        row["arch"]: (row["verdict"], row["limit"]) for row in ask("inspect", "env")["generations"]
    }
    assert (rows["sm_90"], rows["sm_120"]) == (("pass", None), ("warn", "torchvision"))
    assert rows["sm_75"] == ("fail", "torch, torchvision")


@pytest.mark.parametrize(
    "arguments",
    [
        "inspect ./absent",
        "inspect cut.so",
        "inspect bad.whl",
        "inspect sm_8x",
        "inspect sm_80 --gpu 5090,a40",
        "inspect NOT/an//image:!",
        "inspect sm_80 --gpu a40 --driver new",
        "recommend --gpu a40 --python-version three",
        "recommend --gpu nonsense",
        "explain absent.log",
    ],
)
def test_unreadable_input_gets_one_line(arguments):
    write({"cut.so": binaries.cuda_library("sm_80")[:-9], "bad.whl": "text"})
    done = podguard(*arguments.split())
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr


@pytest.mark.parametrize(
    ("names", "torch", "variant", "plain_up_to"),
    [
        ("K80", "2.7.1", "cu118", "2.0"),
        ("M40,P100,GTX 1080 Ti,P40", "2.14.1", "cu126", "2.7"),
        ("V100", "2.14.1", "cu126", "2.10"),
        ("T4,A100,RTX 4090,H100,RTX 5090,B300,DGX Spark", "2.16.0", "cu132", "2.16"),
        ("MI300X", "2.14.1", "rocm7.14", None),
    ],
)
def test_recommendations(names, torch, variant, plain_up_to):
    for name in names.split(","):
        answer = ask("recommend", "--gpu", name)
        assert answer["torch"] == torch
        assert answer["variant"] == variant
        assert answer["plain_install_up_to"] == plain_up_to
        assert answer["plain_install_works"] == (plain_up_to == "2.16")
        assert ("cuDNN" in answer["text"]) == (name == "K80")
        assert "torchvision==0." in answer["command"]


def test_recommend_heeds_the_driver_and_the_python():
    held_back = ask("recommend", "--gpu", "4090", "--driver", "550.54.14")
    assert (held_back["variant"], held_back["held_back_by_driver"]) == ("cu126", True)
    assert ask("recommend", "--gpu", "4090", "--python-version", "3.8")["torch"] == "2.4.1"
    assert ask("recommend", "--gpu", "5090", "--python-version", "3.8")["exit_code"] == 89


def test_a_driver_from_before_the_gpus_generation_is_what_holds_it_back():
    assert ask("recommend", "--gpu", "5090", "--driver", "535")["exit_code"] == 81
    assert ask("inspect", "torch==2.8.0", "--gpu", "5090", "--driver", "535")["exit_code"] == 81
    rows = ask("inspect", "torch==2.8.0", "--driver", "470")["generations"]
    assert {row["limit"] for row in rows if row["arch"] == "sm_80"} == {"the driver"}


@pytest.mark.parametrize(
    ("gpus_named", "exit_codes"), [("4090,5090", {0}), ("T4,A100,H100,B200", {80, 81})]
)
def test_conda_forges_llama_server(gpus_named, exit_codes):
    server = parts.part("conda-llama/bin/llama-server")
    answers = [ask("inspect", server, "--gpu", n, "--driver", "570") for n in gpus_named.split(",")]
    assert {answer["exit_code"] for answer in answers} == exit_codes


def test_advice_on_an_environment_respects_its_pins():
    pinning = {"vllm-0.8.5.dist-info/METADATA": "Requires-Dist: torch==2.4.1\n"}
    environment("env", torch_files() | pinning)
    assert "vllm 0.8.5 needs torch==2.4.1" in ask("inspect", "env", "--gpu", "5090")["text"]
