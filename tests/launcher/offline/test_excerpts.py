"""What is kept of a long log."""

import random

import pytest

from podguard.offline import excerpts
from podguard_entrypoint.gate.rules import signatures
from tests.support import cases
from tests.support.asking import ask

BLOCK = 1 << 13
NO_KERNEL = "RuntimeError: CUDA error: no kernel image is available for execution on the device"
STEPS = "".join(f"step {n}: loss 0.{n * 7919 % 9973}, cuda error {n}.5\n" for n in range(5000))
PREFIXES = ["", "2026-01-02T03:04:05.678Z \x1b[31m", "(Worker_TP0 pid=7) [rank3]: "]


def kept_of(log):
    data = log.encode()
    return excerpts.of(data[start : start + BLOCK] for start in range(0, len(data), BLOCK))


def found_in(log):
    return {signature.id for signature in signatures.recognise(log)}


def wrapped(text, width, prefix=""):
    return "".join(f"{prefix}{text[n : n + width]}\n" for n in range(0, len(text), width))


@pytest.mark.parametrize("seed", range(12))
def test_the_excerpt_shows_every_error_that_the_whole_log_does(seed):
    chance = random.Random(seed)
    errors = (case["log"] for case in chance.sample(cases("wordings"), 8))
    dressed = (wrapped(e, chance.choice([7, 20, 80, 999]), chance.choice(PREFIXES)) for e in errors)
    log = STEPS + "".join(error + STEPS[: chance.randrange(30_000)] + "\n" for error in dressed)
    kept = kept_of(log + STEPS)
    assert found_in(kept) == found_in(log) != set()
    assert len(kept) < len(log + STEPS)


@pytest.mark.parametrize("offset", range(0, 120, 17))
@pytest.mark.parametrize("width", [1, 7, 200])
def test_an_error_may_lie_across_two_blocks(offset, width):
    before = STEPS.replace("cuda", "mean")[: 20 * BLOCK - offset] + "\n"
    assert found_in(kept_of(before + wrapped(NO_KERNEL, width) + STEPS)) == {"no-kernel-image"}


@pytest.mark.parametrize(
    ("harmless", "error", "found"),
    [
        ("CUDA error 0\n", "CUDA error 209\n", "no-kernel-image"),
        ("offloaded 9/9 layers to GPU\n", "offloaded 0/9 layers to GPU\n", "fell-back-to-cpu"),
        ("NVRM: Xid (PCI:0:1): 13, pid=7\n", "NVRM: Xid (PCI:0:1): 79, pid=7\n", "gpu-lost"),
        (
            wrapped("RuntimeError: CUDA error: out of range", 7),
            wrapped("RuntimeError: CUDA error: out of memory", 7),
            "out-of-memory",
        ),
    ],
)
def test_an_error_is_found_after_lines_that_look_the_same(harmless, error, found):
    lines = STEPS.splitlines(keepends=True)
    before = "".join(line + harmless * (n % 100 == 0) for n, line in enumerate(lines))
    assert found_in(kept_of(before + error + STEPS)) == {found}


def test_no_error_arises_where_the_log_is_cut():
    line = "cuda error 209.5\n"
    assert not any(found_in(kept_of(" " * shift + line * 15_000)) for shift in range(len(line)))


def test_an_error_is_found_in_a_log_of_one_line():
    steps = STEPS.replace("\n", " ")
    assert found_in(kept_of(steps + NO_KERNEL + steps)) == {"no-kernel-image"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
def test_a_dressed_error_is_found_among_progress_bars(encoding):
    bars = "".join(f"\r{n % 100}%|{'█' * (n % 9):9}| {n}/99999 [4.0it/s]" for n in range(50_000))
    error = wrapped(NO_KERNEL, 7, PREFIXES[1]).replace("\n", "\x1b[0m\r\n")
    assert ask("explain", log=f"{bars}\n{error}{bars}".encode(encoding))["blame"] == "gpu"


def test_lines_of_a_known_shape_are_not_searched(monkeypatch):
    searched = []
    monkeypatch.setattr(signatures, "within", lambda text: searched.append(text) or [])
    kept_of(STEPS * 10)
    assert 0 < sum(map(len, searched)) < 4 * BLOCK
