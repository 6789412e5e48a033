"""`explain`."""

import re
import string

import pytest
from hypothesis import HealthCheck, given, settings, strategies

from podguard_entrypoint.gate.rules import signatures
from tests.support import cases
from tests.support.asking import ask

OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
CHAIN = "\nDuring handling of the above exception, another exception occurred:\n\n"


def raised(error, file="/job/train.py"):
    return f'Traceback (most recent call last):\n  File "{file}", line 9, in f\n    g()\n{error}\n'


@pytest.mark.parametrize("case", cases("logs"), ids=lambda case: case["log"][:40])
def test_logs_from_the_field(case):
    answer = ask("explain", log=case["log"])
    assert answer["blame"] in case["blames"]
    assert (answer["exit_code"] == 89) == (answer["blame"] is None)
    (finding,) = answer["findings"]
    assert re.search(case.get("says", "."), f"{finding['message']} {finding['fix']}", re.S)


@pytest.mark.parametrize("case", cases("wordings"), ids=lambda case: case["kind"])
def test_each_frameworks_words_for_a_kind_of_error(case):
    finding = ask("explain", log=case["log"])["findings"][0]
    assert finding["check"] == case["kind"]
    assert case.get("says", "") in f"{finding['message']} {finding['fix']}"


@pytest.mark.parametrize(
    "log",
    [
        "val_acc: not found",
        "FileNotFoundError: weights.h5: No such file or directory",
        "WARNING: this kernel requires SM90, but the GPU is SM86; falling back to Triton",
        "INFO: the CUTLASS back end requires Hopper",
        "ValueError: unsupported model architecture",
    ],
)
def test_words_that_only_resemble_an_error(log):
    assert ask("explain", log=log)["exit_code"] == 89


@pytest.mark.parametrize(
    ("account", "is_held"),
    [
        ("Process 7 has 21 GiB memory in use. This process has 2.5 GiB memory in use.", True),
        ("Process 7 has 3 GiB memory in use. This process has 20.5 GiB memory in use.", False),
        ("Process 7 has 23.5 GiB memory in use. 22.9 GiB is allocated by PyTorch.", False),
        ("5 GiB is allocated by PyTorch, and 17 GiB is reserved by PyTorch but unused.", False),
        ("Process 7 has 22 GiB memory in use. 900 MiB is allocated by PyTorch.", True),
        ("Process 7 has 23.5 GiB memory in use.", False),
    ],
)
def test_no_larger_card_is_offered_for_memory_that_others_hold(account, is_held):
    log = f"{OUT_OF_MEMORY} GPU 0 has a total capacity of 23.64 GiB of which 90 MiB is free. "
    answer = ask("explain", log=log + account)
    assert answer["findings"][0]["check"] == ("memory-held" if is_held else "out-of-memory")
    assert ("These have more" in answer["text"]) != is_held


@pytest.mark.parametrize(
    ("file", "is_offered"),
    [
        ("/lib/site-packages/torch/_native/ops/bmm_outer_product/triton_impl.py", True),
        ("/lib/site-packages/torch/_native/registry.py", False),
        ("/lib/site-packages/torch/_inductor/codegen/triton.py", False),
    ],
)
def test_torchs_switch_is_offered_only_where_torch_chose_triton(file, is_offered):
    answer = ask("explain", log=raised("RuntimeError: Failed to find C compiler.", file))
    assert ("TORCH_DISABLE_NATIVE_JIT=1" in answer["text"]) == is_offered


def test_a_wrapped_error_still_has_its_header_named():
    log = "a.cu:1:10: fatal error: cuso\nlverDn.h: No such fi\nle or directory"
    assert "libcusolver-dev" in ask("explain", log=log)["text"]


@pytest.mark.parametrize(
    ("more", "blame"),
    [("", "image"), ("Failed to initialize NVML: Driver/library version mismatch\n", "host")],
)
def test_error_803_is_the_images_unless_nvml_is_mismatched_too(more, blame):
    assert ask("explain", log=more + raised("RuntimeError: CUDA error 803"))["blame"] == blame


@pytest.mark.parametrize(
    ("ending", "blame"),
    [
        ("trying a smaller batch\n" + raised("KeyError: 'label'"), None),
        (CHAIN + raised("KeyError: 'label'"), "config"),
        (raised("AttributeError: no 'kernel'", "/lib/site-packages/peft/lora.py"), "config"),
        (raised("EOFError"), "config"),
        ("step\n" * 500, "config"),
    ],
)
def test_an_error_counts_unless_the_job_went_on_to_a_slip_of_its_own(ending, blame):
    answer = ask("explain", log=raised(OUT_OF_MEMORY) + ending)
    assert answer["blame"] == blame
    assert ("It had survived this: The GPU's memory" in answer["text"]) == (blame is None)


@pytest.mark.parametrize(
    ("more", "arguments", "words"),
    [
        (" GPU 0 has a total capacity of 23.64 GiB", [], "podguard gpus --min-vram 32"),
        (" (GPU 0; 79.15 GiB total capacity;", [], "B200 (180 GB)"),
        ("", ["--gpu", "T4"], "podguard gpus --min-vram 2"),
    ],
)
def test_after_running_out_of_memory_the_cards_with_more_are_named(more, arguments, words):
    assert words in ask("explain", *arguments, log=OUT_OF_MEMORY + more)["text"]


@pytest.mark.parametrize(
    "error",
    [
        "cupy_backends.cuda.api.driver.CUDADriverError: CUDA_ERROR_NO_BINARY_FOR_GPU",
        "Error no kernel image is available for execution on the device in /src/csrc/ops.cu",
    ],
)
def test_no_torch_is_prescribed_for_another_packages_error(error):
    prescribed = ask("explain", "--gpu", "5090", log="CUDA error: no kernel image is available")
    answer = ask("explain", "--gpu", "5090", log=error)
    assert (answer["blame"], "not from PyTorch" in answer["text"]) == ("gpu", True)
    assert ["pip install torch" in each["text"] for each in (prescribed, answer)] == [True, False]


@pytest.mark.parametrize(
    ("log", "words"),
    [
        ("ggml_cuda_init: failed to initialize CUDA: unknown error", "in a broken state"),
        ("LightGBMError: GPU Tree Learner was not enabled in this build.", "without any GPU"),
        ("WARNING: Device is changed from GPU to CPU", "went on without it"),
        ("RuntimeError: Library cublas64_12.dll is not found", "is not installed"),
        ('LoadLibrary failed with error 126 "" for onnxruntime_providers_cuda.dll', "is not inst"),
        ("libcublasLt.so.12: cannot open shared object file", "so.12, from nvidia-cublas-cu12"),
    ],
)
def test_what_is_said_of_native_libraries_errors(log, words):
    assert words in ask("explain", log=log)["text"]


def test_a_jobs_own_download_is_no_container_that_never_started():
    assert ask("explain", log="401 Unauthorized; unexpected EOF in data.tar")["exit_code"] == 89


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_explain_picks_the_facts_out_of_a_pasted_log(encoding):
    log = (
        "\x1b[33m/venv/lib/python3.10/site-packages/torch/a.py:230: UserWarning:\x1b[0m\r\n"
        "12:00:01 NVIDIA GeForce RTX 5090 with CUDA capability sm_120 is not compatible with\r\n"
        "12:00:01 the current PyTorch installation. The current PyTorch install supports CUDA\r\n"
        "12:00:01 capabilities sm_50 sm_60 sm_70 sm_75\r\n12:00:01 sm_80 sm_86 sm_90.\r\n"
        "| NVIDIA-SMI 570.124.06   Driver Version: 570.124.06   CUDA Version: 12.8 |\r\n"
    )
    answer = ask("explain", log=log.encode(encoding))
    assert (answer["arch"], answer["driver"], len(answer["targets"])) == ("sm_120", "570.124.06", 7)
    assert "torch==2.13.0+cu129" in answer["text"]


def test_explain_finds_nvrtcs_error_in_megabytes_of_kernel_source():
    noise = "template <typename T> __device__ T apply(T a) { return a; } // out of range\n" * 40_000
    log = (
        f"RuntimeError:\n{noise}nvrtc: error: invalid value for --gpu-architecture (-arch)\n{noise}"
    )
    answer = ask("explain", "--gpu", "4090", log=log)
    assert (answer["blame"], answer["arch"]) == ("gpu", "sm_89")


def test_no_other_pytorch_is_prescribed_where_only_another_gpu_helps():
    answer = ask("explain", "--gpu", "t4", log="FlashAttention only supports Ampere GPUs or newer.")
    assert answer["blame"] == "gpu"
    assert "pip install" not in answer["text"]


@pytest.mark.parametrize("signature", signatures.known(), ids=lambda signature: signature.id)
@settings(max_examples=10, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=strategies.data())
def test_the_shortcut_through_long_logs_passes_over_no_match(signature, data):
    pattern = data.draw(strategies.sampled_from(signature.patterns)).replace(" ", "")
    text = data.draw(strategies.from_regex(pattern, alphabet=string.printable[:94]))
    assert signature in signatures.within(text)
