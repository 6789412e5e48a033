"""Telling a GPU's fault from a job's own."""

import random
import re
import textwrap

import pytest

from podguard_entrypoint.gate.rules import fatal_error, signatures
from tests.support import parts, run

TRACEBACK = (
    'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    step()\n'
)
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered\n"
HINTS = (
    "CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace"
    " below might be incorrect.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
)
OWN_BUG = f"{TRACEBACK}KeyError: 'label'\n"
CHAIN = "\nDuring handling of the above exception, another exception occurred:\n\n"
NO_KERNEL = "RuntimeError: CUDA error: no kernel image is available for execution on the device\n"
CAUSE = "\nThe above exception was the direct cause of the following exception:\n\n"
BAR = " 12%|█▏  | 12/100 [00:03<00:22,  4.0it/s]\r"
PEER_GONE = f"{TRACEBACK}RuntimeError: [gloo] Connection closed by peer [127.0.0.1]:4242\n"


def torchrun(exit_code=1):
    return f"""\
W1225 12:00:01.000000 77 torch/distributed/elastic/multiprocessing/api.py:897] Sending SIGTERM
{TRACEBACK}torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
============================================================
train.py FAILED
------------------------------------------------------------
Failures:
  <NO_OTHER_FAILURES>
------------------------------------------------------------
Root Cause (first observed failure):
[0]:
  time      : 2026-12-25_12:00:01
  host      : pod
  rank      : 1 (local_rank: 1)
  exitcode  : {exit_code} (pid: 78)
  error_file: <N/A>
  traceback : To enable traceback see: https://pytorch.org/docs/stable/elastic/errors.html
============================================================
"""


def of_rank(number, text):
    return textwrap.indent(text, f"[rank{number}]: ")


VLLM = (
    textwrap.indent(
        TRACEBACK + ECC + HINTS, "(EngineCore_DP0 pid=9) ERROR 12-25 12:00:01 [core.py:7] "
    )
    + "(APIServer pid=8) loading the tokenizer\n"
    + textwrap.indent(
        f"{TRACEBACK}RuntimeError: Engine core initialization failed. See root cause above.\n",
        "(APIServer pid=8) ",
    )
)
RAY = (
    f"{TRACEBACK}ray.exceptions.RayTaskError(RuntimeError): \x1b[36mray::train()\x1b[39m (pid=7)\n"
    f'  File "train.py", line 3, in train\n{ECC}{HINTS}'
)
RICH = (
    "╭── Traceback (most recent call last) ──╮\n│ /job/train.py:9 in <module> │\n╰──╯\n"
    "AcceleratorError: CUDA error: uncorrectable ECC \nerror encountered\n"
    "CUDA kernel errors might be asynchronously reported at \nsome other API call.\n"
)


@pytest.mark.parametrize(
    ("log", "blame"),
    [
        (TRACEBACK + ECC + HINTS, "host"),
        (TRACEBACK + ECC + CHAIN + OWN_BUG, "host"),
        (of_rank(1, TRACEBACK + ECC), "host"),
        (of_rank(1, TRACEBACK + ECC) + "step 9\n" + of_rank(0, PEER_GONE) + torchrun(), "host"),
        (f"{TRACEBACK}{ECC}{TRACEBACK}subprocess.CalledProcessError: Command 'x' failed\n", "host"),
        (f"{TRACEBACK}{ECC}\nSet the environment variable HYDRA_FULL_ERROR=1 for more.\n", "host"),
        (VLLM, "host"),
        (RAY, "host"),
        (RICH, "host"),
        (
            "  what():  CUDA error: uncorrectable ECC error encountered\n" + "frame #1: f\n" * 40,
            "host",
        ),
        ("Error no kernel image is available for execution on the device at line 7", "gpu"),
        (TRACEBACK + NO_KERNEL + CAUSE + TRACEBACK + "LoadError: no model\n", "gpu"),
        (f"{TRACEBACK}{NO_KERNEL}{CHAIN}{TRACEBACK}ray.exceptions.ActorDiedError: x\n", "gpu"),
        (f"{TRACEBACK}{ECC}Exception ignored in: <function tqdm.__del__>\n{OWN_BUG}", "host"),
        (f"{TRACEBACK}{ECC}Error in atexit._run_exitfuncs:\n{OWN_BUG}", "host"),
        (f"{TRACEBACK}{ECC}Exception in thread Thread-1 (_pin_memory_loop):\n{OWN_BUG}", "host"),
        (TRACEBACK + ECC + BAR * 4, "host"),
        (TRACEBACK + ECC.replace(": ", ": bad row 7 in tickets.csv: ", 1), None),
        (NO_KERNEL + BAR * 3000, None),
        (TRACEBACK + NO_KERNEL + CHAIN + OWN_BUG, None),
        (f"{OWN_BUG}Exception ignored in: <function Model.__del__>\n{TRACEBACK}{NO_KERNEL}", None),
        (OWN_BUG, None),
        (f"{TRACEBACK}{ECC}recovered\n{OWN_BUG}", None),
        (f"{TRACEBACK}{ECC}too low\n", None),
        (f"{TRACEBACK}{ECC}too low\n{torchrun()}", None),
        (of_rank(1, TRACEBACK + ECC) + of_rank(0, OWN_BUG) + torchrun(), None),
        (TRACEBACK + ECC + torchrun(-9), None),
        (f"sm_120 is not compatible with the current PyTorch installation.\n{OWN_BUG}", None),
        (f"{TRACEBACK}    check('no kernel image is available')\nValueError: bad\n", None),
        (f"{TRACEBACK}KeyError: 'CUDA error: uncorrectable ECC error encountered'\n", None),
        (f"{TRACEBACK}RuntimeError: CUDA error: device-side assert triggered\n", None),
        (f"{TRACEBACK}RuntimeError: CUDA error: unknown error\n", None),
        (ECC + "  step\n" * 50, None),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_only_a_gpu_librarys_last_words_are_proof(log, blame):
    error = fatal_error.find(log, "sm_86")
    assert (error.signature.blame if error and error.is_conclusive else None) == blame


@pytest.mark.parametrize(
    ("log", "suspicion"),
    [
        ("CUDA error 209: something\nAborted", "no-kernel-image"),
        (f"{TRACEBACK}RuntimeError: CUDA error: unknown error\n", "unknown-error"),
        (f"{TRACEBACK}{ECC}Training failed.\n", "ecc"),
        (TRACEBACK + NO_KERNEL + CHAIN + OWN_BUG, "no-kernel-image"),
        ("epoch 9: squared error 8031.7\n", None),
        (f"{TRACEBACK}ConnectionError: 503, the server is busy or unavailable\n", None),
        (f"{TRACEBACK}RuntimeError: the payroll system not yet initialized\n", None),
        (TRACEBACK + ECC + "step\n" * 300, None),
        ("nvcc fatal   : Unsupported gpu architecture 'compute_70'\n", "build-flag"),
        ("nvcc fatal   : Unsupported gpu architecture 'compute_120'\n", "build-flag"),
        ("nvcc fatal   : Unsupported gpu architecture 'compute_86'\n", "compiler-too-old"),
    ],
)
def test_what_raises_a_suspicion(log, suspicion):
    error = fatal_error.find(log, "sm_86")
    assert (error and error.signature.id) == suspicion
    assert not (error and error.is_conclusive)


@pytest.mark.parametrize(("arch", "is_proof"), [("sm_70", True), ("sm_86", False), ("", False)])
def test_a_library_that_wants_a_newer_gpu_is_believed_only_on_an_older_one(arch, is_proof):
    log = f"{TRACEBACK}RuntimeError: FlashAttention only supports Ampere GPUs or newer.\n"
    assert fatal_error.find(log, arch).is_conclusive == is_proof


@pytest.mark.parametrize(
    ("error", "found"),
    [
        ("unspecified launch failure", ["launch-failure"]),
        ("device-side assert triggered", ["own-kernel-bug"]),
        ("operation not permitted", []),
    ],
)
def test_torchs_hint_at_device_side_assertions_is_no_evidence(error, found):
    hint = "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
    log = f"{TRACEBACK}torch.AcceleratorError: CUDA error: {error}\n{HINTS}{hint}"
    assert [signature.id for signature in signatures.recognise(log)] == found


def real_torch(source, *options, version="2.14.1", env=()):
    """Return what a real torch prints as it fails on the stand-in card."""
    path = "" if version == "2.14.1" else parts.part("second-torch")
    checked = f"import torch; assert torch.__version__.startswith('{version}'); {source}"
    python = ["env", f"PYTHONPATH={path}", *env, parts.cuda_python()]
    return run(*parts.standin(*options), *python, "-c", checked).stderr


@pytest.mark.heavy
@pytest.mark.parametrize("version", ["2.11.0", "2.14.1"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--sm 61", "no-kernel-image"),
        ("--cuda 12.4", "driver-too-old"),
        ("--fault 999", "unknown-error"),
        ("--fault 803", "driver-mismatch"),
        ("--launch 719", "launch-failure"),
        ("--launch 710", "own-kernel-bug"),
    ],
)
def test_real_torchs_words(version, options, expected):
    log = real_torch("torch.ones(1, device='cuda')", *options.split(), version=version)
    assert signatures.recognise(log)[0].id == expected, log
    assert fatal_error.find(log).signature.id == expected, log


@pytest.mark.heavy
@pytest.mark.parametrize("expected", ["no-c-compiler", "no-python-header"])
def test_real_torchs_own_use_of_triton_in_a_slim_image(tmp_path, expected):
    compiler = tmp_path / "without-headers"
    compiler.write_text('#!/bin/bash\nexec cc "${@/#-I*include\\/python*/-I/none}"\n')
    compiler.chmod(0o755)
    slim = "PATH=/none" if expected == "no-c-compiler" else f"CC={compiler}"
    source = "a = torch.empty(2, 64, 1, device='cuda'); torch.bmm(a, a.mT)"
    log = real_torch(source, "--sm", "89", env=["env", "-uCC", slim, f"TRITON_HOME={tmp_path}"])
    signature = fatal_error.find(log).signature
    assert signature.id == expected, log
    assert "TORCH_DISABLE_NATIVE_JIT=1" in signature.cure


@pytest.mark.parametrize("width", [7, 20, 41])
def test_a_line_may_be_wrapped_coloured_and_stamped(width):
    text = "RuntimeError: CUDA error: no kernel image is available for execution on the device"
    lines = (text[start : start + width] for start in range(0, len(text), width))
    log = "".join(f"2026-01-02T03:04:05.678Z \x1b[31m{line}\x1b[0m\r\n" for line in lines)
    assert signatures.recognise(log)[0].blame == "gpu"


def example_of(pattern, chance):
    """Return a text that a signature's pattern matches."""
    text = re.sub(r"\[\^\)\]\{.*?\}|\\S\{.*?\}\??", "x", pattern)
    text = re.sub(r"\[\\w[^]]*\]\{.*?\}\??", "x", text).replace(":?", ":")
    text = re.sub(r"\[(:?')[^]]*\]\??", r"\1", text)
    text = re.sub(r"\\w\*|\[\.\\d\]\*", "", text)
    text = re.sub(r"\\d\+?", "6", re.sub(r"\[(\w)\w*\]\??", r"\1", text))
    group = r"(?<!\\)\(((?:[^()\\]|\\.)*)\)\??"
    while re.search(group, text):
        text = re.sub(group, lambda match: chance.choice(match[1].split("|")), text)
    return re.sub(r"\\(.)", r"\1", text.replace("_?", "_"))


def test_the_fragments_below_really_are_fragments_of_every_signature():
    for signature in signatures.known():
        examples = [example_of(pattern, random.Random(0)) for pattern in signature.patterns]
        assert any(signature in signatures.recognise(text) for text in examples), signature.id


@pytest.mark.parametrize("seed", range(40))
def test_no_failure_of_a_jobs_own_is_proof_however_its_log_is_salted(seed):
    chance = random.Random(seed)
    fragments = [example_of(p, chance) for s in signatures.known() for p in s.patterns]
    sentences = [example_of(p, chance) for s in signatures.known() for p in s.proofs]
    survived = [f"{TRACEBACK}RuntimeError: CUDA error: {text}\n{HINTS}" for text in sentences]
    lines = [f"step {n}: error {chance.uniform(0, 9000):.1f}\n" for n in range(2000)]
    lines += [f"sample: {text}\n" for text in fragments + sentences] + survived
    chance.shuffle(lines)
    fragment, sentence = chance.choice(fragments), chance.choice(sentences)
    endings = [
        OWN_BUG,
        f"{TRACEBACK}ValueError: bad row {sentence!r}\n",
        f"{TRACEBACK}AssertionError: {fragment}\n",
        f"{TRACEBACK}json.decoder.JSONDecodeError: {sentence}\n",
        f"{chance.choice(survived)}accuracy too low\n",
        f"{chance.choice(survived)}retrying\n{OWN_BUG}",
        f"last sample: {fragment.replace('error', 'fault')}\n",
    ]
    for ending in endings:
        for launcher in ("", torchrun(), f"{TRACEBACK}subprocess.CalledProcessError: 1\n"):
            error = fatal_error.find(f"{''.join(lines)}done\n{ending}{launcher}", "sm_86")
            assert not (error and error.is_conclusive), ending
