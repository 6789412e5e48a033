"""Finds the error that ended a program, and says how much it proves.

Output is only a hint: jobs print errors that they survive, and data that looks like errors. So the
log is read backwards from its end, and only as far as the last error and those that led to it.
"""

from __future__ import annotations

import re
from collections import Counter
from typing import Iterator, NamedTuple

from ..report import CheckStatus, Finding
from ..tables import packages
from ..targets import capability
from . import signatures
from .signatures import Signature

MACHINE_BLAMES = ("gpu", "driver", "host")

_NEAR_THE_END, _NEAR_A_RELAY = 20, 200
_CLOSING_BARS = 32
"""How many lines progress bars may draw as the processes that own them exit."""
_LONGEST_START = 400
_TRACEBACK = "Traceback (most recent call last)"
_RAISED = re.compile(r"\s*([A-Za-z_][\w.]*(?:Error|Exception|Exit|Interrupt)\w*)(?:[:(]|\s*$)")
_HANDLED = "During handling of the above"
_CHAINED = re.compile(f"{_HANDLED}|The above exception was the direct cause")
# Python prints these for a destructor or an exit handler, and goes on.
_IGNORED = re.compile(r"Exception ignored |Error in atexit")
# With these a launcher, or a process that waited for another, reports that one's death.
_RELAYS = re.compile(
    r"ChildFailedError|CalledProcessError|Process(Exited|Raised)Exception|SignalException"
    r"|BrokenProcessPool|EngineDeadError|root cause|Ray(Task|Actor)Error|ActorDiedError"
    r"|TrainingFailedError|WorkerGroupError|Dist(Backend|Network|Store)Error|(closed|reset) by peer"
)
_RELAYS_A_KILL = re.compile(r"exitcode *: -9\b|SIGKILL|return code = -9\b")
# What libraries and launchers add after a program's last words.
_AFTERMATH = re.compile(
    r"\s*$|(CUDA|HIP) kernel errors might|For debugging consider|Compile with `|Search for `"
    r"|Device-side assertions|Exception raised from|frame #\d|<omitting|terminate called|╰"
    r"|Aborted|Segmentation fault|\[[WE]\d{3,4} |[WE]\d{4} [\d:.]+ |(INFO|WARNING)(:  | \d\d-\d\d)"
    r"|={10}|-{10}|\S+ FAILED$|Failures:|\s+<NO_OTHER_FAILURES>|Root Cause \(|\[\d+\]:$"
    r"|\s+(time|host|rank|exitcode|error_file|traceback) *: |\[(INFO|ERROR)\] \[launch\.py"
    r"|Set the environment variable HYDRA|wandb:|make(\[\d+\])?: \*\*\*|ERROR conda\.cli"
    r"|.*resource_tracker"
)
_PROGRESS = re.compile(r"\d%.*\d\w?/\d[\d.]*\w? \[|\d ?(it/s|s/it)\b")
_GPU_WORDS = re.compile(
    r"cu(da|dnn|blas)|gpu|nv(idia|ml|rtc|link|cc)|nccl|hip|roc(m|blas)|ptx|triton|\bxid\b", re.I
)
_ERROR_WORDS = re.compile(r"error|err:|fail|fatal|unable|what\(\)|nvrm")
# GPU libraries raise RuntimeError or classes of their own. These quote data, or the job itself.
_NOT_FROM_A_GPU = re.compile(
    r"(Assertion|Attribute|Connection\w*|FileNotFound|Index|Key|Lookup|Name|OS|Type|Unicode\w*)Error"
    r"|.*(Decode|HTTP|Parser?|Validation)Error|Exception|SystemExit"
)
_PROGRAMMING_ERRORS = re.compile(
    r"(Attribute|FileNotFound|Index|Key|Name|Type|UnboundLocal|Value|ZeroDivision)Error"
)
_FRAME = re.compile(r'File "(.*)", line \d')
_NATIVE_TRITON = re.compile(r"torch[/\\]_native[/\\].*triton")
_WITHOUT_NATIVE_TRITON = (
    "Or set TORCH_DISABLE_NATIVE_JIT=1: it was PyTorch itself that chose Triton for this operator."
)
# The figures in torch's out-of-memory error, in squashed text.
_SIZE = r"(\d+(?:\.\d+)?)(bytes|[kmg]ib)"
_CAPACITY = (f"total capaci?ty of {_SIZE}", f";{_SIZE} total capacity")
_NOT_OF_OTHERS = (
    (f"{_SIZE} (?:is )?free",),
    (f"this process has {_SIZE}", f"{_SIZE} reserved in total", f"{_SIZE} is allocated by pytorch"),
    (f"{_SIZE} is reserved by pytorch but",),
)
_GIB = {"bytes": 2**-30, "kib": 2**-20, "mib": 2**-10, "gib": 1}
_CONTEXT_GIB = 2
"""What CUDA and its libraries may take for a process, beyond what torch counts."""


class FatalError(NamedTuple):
    signature: Signature
    is_conclusive: bool
    """Whether these were a GPU library's words, came last, and can have no other cause."""
    package: str = ""
    """The package other than torch whose code is at fault, where the error itself shows that."""

    def finding(self, status: CheckStatus) -> Finding:
        known = self.signature
        cause = known.cause
        if self.package:
            cause += f" The error comes from {self.package}, not from PyTorch."
        return Finding(known.id, status, cause, known.cure, known.blame)


class _Line(NamedTuple):
    text: str
    later: int
    """How many lines of its own the program printed after this one."""
    was_handled: bool
    """Whether the program caught this error, and met another while it dealt with it."""


def find(log: str, arch: str = "") -> FatalError | None:
    """Return the known error that a log ends in, on a GPU of this architecture if that is known."""
    lines = list(_last_errors(log))
    text = "\n".join(line.text for line in reversed(lines))
    for signature in signatures.recognise(text):
        if signature.id == "compiler-too-old" and _names_another_gpu(text, arch):
            signature = signatures.named("build-flag")
        is_proved = any(_proves(line, signature, arch) for line in lines)
        is_plausible = signature.blame not in MACHINE_BLAMES or _GPU_WORDS.search(text)
        if is_proved or (is_plausible and not signature.only_warns):
            return traced(signature, log, is_conclusive=is_proved)
    return None


def traced(signature: Signature, log: str, *, is_conclusive: bool = False) -> FatalError:
    """Follow an error in a log to its true cause, and to the package that it comes from."""
    if signature.may_follow:
        causes = (each for each in signatures.recognise(log) if each.id in signature.may_follow)
        signature = next(causes, signature)
    if signature.id == "out-of-memory" and _others_hold_most_memory(log):
        signature = signatures.named("memory-held")
    if signature.blame not in ("gpu", "driver", "image"):
        return FatalError(signature, is_conclusive)
    text = signatures.plain(log)
    before, line = _last_mention(signature, text)
    package = _package_in(line)
    if signature.no_build_helps and not package:  # a library's own words, raised where they stand
        frame = re.search(r"-packages[/\\](\w+)", "".join(_frames(before)[-1:]))
        package = _other_than_torch(frame[1]) if frame else ""
    cure = signature.cure_for(signatures.squashed(line or text))
    if any(map(_NATIVE_TRITON.search, _FRAME.findall(text))):
        cure += f"\n{_WITHOUT_NATIVE_TRITON}"
    return FatalError(signature._replace(cure=cure), is_conclusive, package)


def own_error(log: str) -> str | None:
    """Return the error that a log ends in, if it is a mistake in the job's own code."""
    lines = list(_last_errors(log))
    if len(lines) != 1 or _GPU_WORDS.search(lines[0].text):
        return None
    raised = _RAISED.match(lines[0].text)
    files = _frames(signatures.plain(log))
    is_own = (
        raised
        and _PROGRAMMING_ERRORS.fullmatch(raised[1])
        and files
        and "-packages" not in files[-1]
    )
    return lines[0].text.strip()[:_LONGEST_START] if is_own else None


def _frames(text: str) -> list[str]:
    """Return the files in the last traceback."""
    return _FRAME.findall(text.rpartition(_TRACEBACK)[2])


def _last_mention(signature: Signature, text: str) -> tuple[str, str]:
    """Return what precedes the last line that holds an error whole, and that line."""
    lines = text.split("\n")
    while lines and not signatures.search(signature.patterns, signatures.squashed(lines[-1])):
        lines.pop()
    return "\n".join(lines[:-1]), "".join(lines[-1:])


def _others_hold_most_memory(log: str) -> bool:
    """Whether, by torch's last account, over half of the GPU is neither free nor this process's.

    Its list of processes is no help: in a container, this one is there under another id.
    """
    _, found, account = signatures.squashed(signatures.plain(log)).rpartition("triedtoallocate")
    matches = (signatures.search(each, account[:2000]) for each in (_CAPACITY, *_NOT_OF_OTHERS))
    total, free, own, spare = (match and float(match[1]) * _GIB[match[2]] for match in matches)
    if not found or total is None or free is None or own is None:
        return False
    return total - free - own - (spare or 0) > max(total / 2, _CONTEXT_GIB)


def _other_than_torch(module: str) -> str:
    return "" if module in ("torch", "nvidia") else packages.named(module).label


def _package_in(line: str) -> str:
    known = (
        package
        for package in packages.known()
        if package.in_logs and re.search(package.in_logs, line)
    )
    if named := next(known, None):
        return named.label
    path = re.search(r"-packages/(\w+)\S*\.so\b", line)
    return _other_than_torch(path[1]) if path else ""


def _last_errors(log: str) -> Iterator[_Line]:
    """Yield, last first, the lines of the final error and of those that it followed from."""
    printed: Counter[str] = Counter()  # behind a relay, each process is counted by itself
    in_traceback = is_chained = is_relayed = is_explained = was_handled = False
    bars = 0
    for process, line in reversed(list(_without_ignored_errors(_lines(log)))):
        is_bar = bool(_PROGRESS.search(line[:_LONGEST_START]))
        bars += is_bar
        is_aftermath = bars <= _CLOSING_BARS if is_bar else _AFTERMATH.match(line)
        if _RELAYS_A_KILL.search(line) and (is_aftermath or _RELAYS.search(line)):
            return  # a killed process has no last words
        if _TRACEBACK in line:
            in_traceback = False
        elif line.startswith("Exception in thread "):  # which does not end a program by itself
            is_explained = False
        elif _CHAINED.match(line):
            was_handled |= line.startswith(_HANDLED) and is_explained
            is_chained, is_explained = True, False
        elif not (is_aftermath or (in_traceback and line[0].isspace())):
            later = printed["last"] + printed[process]
            if is_explained or sum(printed.values()) > _NEAR_A_RELAY:
                return
            if later <= _NEAR_THE_END:
                yield _Line(line, later, was_handled)
            if _RAISED.match(line):
                is_explained = not _RELAYS.search(line)
                in_traceback, is_chained, is_relayed = True, False, is_relayed or not is_explained
            elif not is_chained:
                printed[process if is_relayed else "last"] += 1


def _without_ignored_errors(lines: list[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    skipping: set[str] = set()
    for process, line in lines:
        if _IGNORED.match(line):
            skipping.add(process)
        elif process not in skipping:
            yield process, line
        elif line[:1].strip() and _TRACEBACK not in line:  # the error's own line ends it
            skipping.remove(process)


def _lines(log: str) -> list[tuple[str, str]]:
    """Return each line without its prefixes, and the process that printed it."""
    text = signatures.uncoloured(log)
    if "╭─" in text:  # rich draws tracebacks so, and leaves a space where it wraps a message
        before, border, message = text.rpartition("╯")
        text = before + border + message.replace(" \n", " ")
    return [(signatures.process_of(line), signatures.plain(line)) for line in text.split("\n")]


def _proves(line: _Line, signature: Signature, arch: str) -> bool:
    text, raised = signatures.squashed(line.text), _RAISED.match(line.text)
    proof = signatures.search(signature.proofs, text)
    if proof is None or line.later or not _ERROR_WORDS.search(text[: proof.end()]):
        return False
    if line.was_handled and signature.blame != "host":  # only a broken GPU leaves no way round
        return False
    if raised and raised[1] == "RuntimeError":  # anyone may raise it, and quote a GPU library
        opening = line.text[raised.end() :].partition(": ")[0]
        if not (_GPU_WORDS.search(opening) or signatures.within(signatures.squashed(opening))):
            return False
    if signature.only_before:
        return (0, 0) < capability(arch) < capability(signature.only_before)
    return not (raised and (_NOT_FROM_A_GPU.fullmatch(raised[1]) or raised[1] == "ValueError"))


def _names_another_gpu(text: str, arch: str) -> bool:
    named = re.findall(r"(?:sm|compute)_(\d{2,3})", text)
    return bool(arch and named) and arch.partition("_")[2] not in named
