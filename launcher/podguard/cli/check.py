"""`podguard check`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from podguard_entrypoint.child import leave_on_signals
from podguard_entrypoint.gate.allowances import checks_in
from podguard_entrypoint.gate.check import Options, run_gate
from podguard_entrypoint.gate.command_line import split_names

from . import options
from .display.console import print_report


class _Repeatable(click.Option):
    """Its variable holds one value. click would split it, at spaces that a path may have."""

    def value_from_envvar(self, ctx: click.Context) -> Any:
        value = self.resolve_envvar_value(ctx)
        return None if value is None else [value]


def _setting(name: str, text: str, **more: Any) -> Callable[[options.F], options.F]:
    """Declare an option that can also be given as a `PODGUARD_*` variable."""
    return click.option(name, help=text, envvar=f"PODGUARD_{name[2:].upper()}", **more)


@click.command()
@_setting(
    "--python",
    "The Python to use; by default, the one with torch.",
    metavar="PATH",
    shell_complete=options.files,
)
@_setting(
    "--require",
    "A package, binary or folder that must run on the GPU.",
    metavar="PACKAGE",
    multiple=True,
    cls=_Repeatable,
)
@_setting("--smoke", "A shell command that must succeed too.", metavar="CMD")
@_setting(
    "--allow",
    "A check whose findings only warn.",
    metavar="CHECK",
    multiple=True,
    cls=_Repeatable,
)
@_setting("--static", "Run no kernels.", is_flag=True)
@_setting("--strict", "Fail on warnings too.", is_flag=True)
@options.as_json
def check(
    python: str | None,
    require: tuple[str, ...],
    smoke: str | None,
    allow: tuple[str, ...],
    static: bool,
    strict: bool,
    as_json: bool,
) -> int:
    """Prove that this machine's GPUs can run its PyTorch and other GPU software."""
    leave_on_signals()
    asked = Options((), python, "none" if static else "all", split_names(require), smoke, strict)
    report = run_gate(asked._replace(allow=checks_in(allow)))
    print_report(report, as_json=as_json)
    return report.exit_code
