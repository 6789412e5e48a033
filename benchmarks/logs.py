"""`explain` on logs far larger than its memory."""

import contextlib
import pydoc_data.topics
import random
from pathlib import Path

from .measuring import SCRIPTS, Row, at_most, once, side_by_side

FAULT = "\nRuntimeError: CUDA error: no kernel image is available for execution on the device\n"
MIB_IN_100_MB = 100e6 / 2**20
PROSE = "<prose>"
WORDS = [word for word in " ".join(pydoc_data.topics.topics.values()).split() if word.isalpha()]


def measure():
    with log_of(steps, 200):
        (small,) = side_by_side(explain, times=3)
    with log_of(steps, 2000):
        large, baseline = side_by_side(explain, grep, times=3)
    met = large.mib < MIB_IN_100_MB
    yield Row(
        "`explain` on a 2 GB log", str(large), "", f"{large.mib:.0f} MiB", "under 100 MB", met
    )
    yield at_most("The same; against a tenth", large, small, 12)
    yield at_most("The same; against `grep`", large, baseline, 10)
    for name, line in (("progress bars", bars), ("a vLLM server's lines", server)):
        with log_of(line, 2000):
            costs = side_by_side(explain, grep, times=3)
        yield at_most(f"2 GB of {name}; against `grep`", *costs, 10)
    with log_of(samples, 2000):
        row = at_most("The same with new prose in 1 line of 100", explain(), grep(), 10)
    yield row._replace(target="", met=True)


def steps(n, chance):
    return f"step {n}: loss {chance.random():.4f}, error {n % 999}.5\n"


def bars(n, chance):
    done = n % 1000
    bar = "█" * (done // 40) + chance.choice("▏▎▍▌")
    rates = f"{chance.uniform(1, 20):5.2f}it/s, loss={chance.random():.3f}"
    end = "\n" if done == 999 else ""
    return f"\rEpoch {n // 1000}: {done // 10:3}%|{bar:25}| {done}/1000 [{clock(n)}, {rates}]{end}"


def server(n, chance):
    messages = (
        f"[loggers.py:123] Running: {n % 50} reqs, GPU KV cache usage: {chance.random():.1%}",
        f"[async_llm.py:270] Added request chatcmpl-{chance.getrandbits(128):032x}.",
        f"[metrics.py:9] cuda error {chance.random():.3f}, loss {chance.gauss():.3f} on cuda:0",
    )
    return f"\x1b[1;36m(APIServer pid=71)\x1b[0m INFO 09-03 {clock(n)} {chance.choice(messages)}\n"


def samples(n, chance):
    return server(n, chance) if n % 100 else f"Generated: {PROSE}\n"


def clock(seconds):
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


@contextlib.contextmanager
def log_of(line, megabytes):
    """The one line that matters stands in the middle."""
    chance = random.Random(0)
    lines = "".join(line(n, chance) for n in range(40_000)).encode()
    first, *rest = lines[: lines.rindex(b"\n", 0, 10**6) + 1].decode().split(PROSE)
    try:
        with open("log", "w", encoding="utf-8") as log:
            for number in range(megabytes):
                log.write(first + "".join(" ".join(chance.choices(WORDS, k=30)) + r for r in rest))
                log.write(FAULT * (number == megabytes // 2))
        yield
    finally:
        Path("log").unlink()


def explain():
    """Exit 80 shows that the line was found."""
    return once(SCRIPTS / "podguard", "explain", "log", exit_code=80)


def grep():
    """It writes to a file, since it stops at the first match if its output is /dev/null."""
    return once("sh", "-c", "exec grep -c -i -E 'error|cuda' log > count")
