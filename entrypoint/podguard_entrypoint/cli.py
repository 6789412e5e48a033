"""`podguard-entrypoint`: the gate, then the container's command."""

from __future__ import annotations

import argparse
import atexit
import gc
import json
import os
import sys
from typing import NoReturn, Sequence

from . import __version__, own_pod
from .child import leave_on_signals
from .container import process, secrets
from .container.ending import PodEnding
from .errors import PodguardError, UsageError
from .gate.allowances import checks_in
from .gate.check import Options, check_expected, run_gate
from .gate.command_line import split_names
from .gate.report import Report, render, report_of_bad_setting, report_of_crash, wants_colour

_ON_FAIL = ("exit", "warn", "stop", "terminate")
_ON_EXIT = ("exit", "stop", "terminate")
_SWITCHES = {
    "static": "run no kernels",
    "strict": "fail on warnings too",
    "across-nodes": "check all nodes of the job, and the way between them",
    "json": "print the report as JSON",
}
_VALUES = {
    "python": ("PATH", "the Python to check (default: the command's, or one that has torch)"),
    "smoke": ("CMD", "a shell command that must succeed too"),
    "expect-gpu": ("GPUS", "check the software against these GPUs, such as 'A40,RTX 5090'"),
    "on-fail": ("ACTION", f"{', '.join(_ON_FAIL)} (default: stop on a rented pod, else exit)"),
    "on-exit": ("ACTION", f"{', '.join(_ON_EXIT)}, once the command has ended (default: as above)"),
    "notify": ("URL", "post the report here when the gate fails or the pod is ended"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (the command goes after --)")


def main(argv: Sequence[str] | None = None) -> int:
    atexit.register(gc.freeze)  # or Python searches all its objects for garbage as it exits
    try:
        leave_on_signals()
        return _run(_parse(list(sys.argv[1:] if argv is None else argv)))
    except PodguardError as error:
        print(f"podguard: {error}", file=sys.stderr)
        return error.exit_code


def _run(arguments: argparse.Namespace) -> int:
    pod = own_pod.recognise(os.environ)
    command: list[str] = arguments.command
    ending = PodEnding(pod, command, arguments.notify, arguments.on_exit)
    if pod and command and ending.on_exit != "exit" and ending.earlier_exit_code is not None:
        return ending.refuse_second_run()

    try:
        report = _check(arguments)
    except UsageError as error:
        if not (pod and command):
            raise
        report = report_of_bad_setting(error)  # exiting would only restart the container
    except Exception as error:  # the same holds for a defect of ours
        report = report_of_crash(repr(error))
    report = secrets.hidden_in(report, [*command, arguments.smoke or ""])
    stream = sys.stderr if command else sys.stdout  # the job's own output stays its own
    text = json.dumps(report.to_json()) if arguments.json else None
    print(text or render(report, colour=wants_colour(stream)), file=stream, flush=True)

    if report.verdict == "fail":
        ending.gate_failed(report, arguments.on_fail)
        if arguments.on_fail != "warn":
            return report.exit_code
    if not command:
        return 0 if report.verdict == "fail" else report.exit_code
    os.environ.update(report.variables)
    if ending.on_exit == "exit":
        process.become(command)
    ending.job_starts()
    exit_code, interrupted = process.act_as_init(lambda: process.become(command))
    if not interrupted:  # a job that the pod's stop cut short is to run again
        ending.job_ended(report, exit_code)
    return exit_code


def _check(arguments: argparse.Namespace) -> Report:
    options = Options(
        command=tuple(arguments.command),
        python=arguments.python,
        kernels="none" if arguments.static else "all",
        require=split_names(arguments.require or [os.environ.get("PODGUARD_REQUIRE", "")]),
        smoke=arguments.smoke,
        strict=arguments.strict,
        allow=checks_in(arguments.allow or [os.environ.get("PODGUARD_ALLOW", "")]),
    )
    if arguments.expect_gpu:
        expected = check_expected(options, arguments.expect_gpu)
        if expected.verdict == "fail" or not arguments.command:
            return expected
    if arguments.across_nodes:
        from .gate.nodes import check, membership

        return check.run_gate_across(options, membership.from_env(os.environ))
    return run_gate(options)


def _parse(words: list[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="podguard-entrypoint",
        usage="%(prog)s [OPTIONS] [-- COMMAND ...]",
        description="Prove that this machine's GPUs can run its software, then run COMMAND.",
        epilog="Each option is also a variable: --on-fail is PODGUARD_ON_FAIL.",
        allow_abbrev=False,
    )
    for name, (metavar, text) in _VALUES.items():
        parser.add_argument(f"--{name}", metavar=metavar, help=text, default=_variable(name))
    text = "a package, binary or folder that must be present and run on the GPU"
    parser.add_argument("--require", action="append", metavar="PACKAGE", help=text)
    text = "a check whose findings only warn"
    parser.add_argument("--allow", action="append", metavar="CHECK", help=text)
    for name, text in _SWITCHES.items():
        parser.add_argument(f"--{name}", action="store_true", help=text, default=_switch(name))
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    arguments, unknown = parser.parse_known_args(words)
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(map(secrets.name_in, unknown))}")
    # argparse drops a varying number of "--", and the command must keep its own.
    start = len(words) - len(arguments.command)
    if words[start : start + 1] == ["--"]:
        start += 1
    arguments.command = words[start:]
    for name, choices in (("on-fail", _ON_FAIL), ("on-exit", _ON_EXIT)):
        value = getattr(arguments, name.replace("-", "_"))
        if value not in (None, *choices):
            raise UsageError(f"--{name} takes {', '.join(choices)}, not {value!r}")
    if arguments.notify:
        from .web import is_url  # urllib is slow to import

        if not is_url(arguments.notify):
            raise UsageError("--notify takes an http:// or https:// URL")
    return arguments


def _variable(option: str) -> str | None:
    return os.environ.get(_variable_for(option)) or None


def _variable_for(option: str) -> str:
    return f"PODGUARD_{option.upper().replace('-', '_')}"


def _switch(option: str) -> bool:
    value = (_variable(option) or "0").lower()
    if value not in ("0", "1", "true", "false", "yes", "no", "on", "off"):
        raise UsageError(f"{_variable_for(option)} takes 1 or 0, not {value!r}")
    return value in ("1", "true", "yes", "on")
