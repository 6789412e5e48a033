"""Options that several commands share, and the types that check them."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar

import click

from podguard_entrypoint import durations
from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.gate.facts import Driver
from podguard_entrypoint.gate.tables.torch_builds import PLATFORMS

from ..model import option_values

F = TypeVar("F", bound=Callable[..., Any])


class Parsed(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A type made from a function that raises UsageError."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(str(value))
        except UsageError as error:
            self.fail(str(error), param, ctx)


def _moment(text: str) -> float:
    with contextlib.suppress(UsageError):
        return time.time() - durations.parse(text)
    try:
        return datetime.fromisoformat(text.strip()).timestamp()
    except (ValueError, OverflowError):
        raise UsageError(f"{text!r} is no time; write it like 7d, 2h or 2026-12-01") from None


MOMENT = Parsed("when", _moment)
URL = Parsed("url", option_values.URL.parse)


def files(context: click.Context, parameter: click.Parameter, typed: str) -> Any:
    """Let the shell complete a path, which need not exist and so is not a `click.Path`."""
    return click.Path().shell_complete(context, parameter, typed)


def as_json(function: F) -> F:
    return click.option("--json", "as_json", is_flag=True, help="Print JSON.")(function)


def for_a_described_machine(function: F) -> F:
    driver = click.option(
        "--driver", metavar="VERSION", help="A driver, as 570.124.06, 570 or 12.8."
    )
    platform = click.option(
        "--platform",
        type=click.Choice(PLATFORMS),
        help="By default, where this GPU is usually found.",
    )
    return driver(platform(function))


def usual_platform(*, arm_host: bool) -> str:
    if arm_host:
        return "linux-aarch64"
    return "windows-x86_64" if sys.platform == "win32" else "linux-x86_64"


def driver_of(text: str | None, platform: str) -> Driver:
    from podguard_entrypoint.gate.tables.cuda import parse_driver

    return parse_driver(text, platform) if text else Driver()
