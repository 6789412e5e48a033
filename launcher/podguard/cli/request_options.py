"""The flags that are made from the fields of a `Request`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import click
from click.core import ParameterSource
from click.shell_completion import CompletionItem

from podguard_entrypoint import durations

from .. import providers
from ..model import option_values as kinds
from ..model.request import OPTIONS, Option, Topic
from ..service import settings
from . import options


class RequestCommand(click.Command):
    """A command with some of a request's options, which its help shows by topic."""

    def __init__(self, *arguments: Any, fields: Iterable[Option], **more: Any) -> None:
        super().__init__(*arguments, **more)
        self._topics = {each.name: each.topic for each in fields}
        self.params[:0] = map(_flag, fields)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = defaultdict(list)
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (row := option.get_help_record(ctx)):
                rows[self._topics.get(str(option.name), Topic.COMMAND)].append(row)
        for topic, of_one_topic in rows.items():
            with formatter.section(topic):
                formatter.write_dl(of_one_topic)


def given_in(context: click.Context) -> dict[str, Any]:
    """Return the request's fields that stand on the command line."""
    names = (each.name for each in OPTIONS if each.name in context.params)
    typed = (n for n in names if context.get_parameter_source(n) is ParameterSource.COMMANDLINE)
    return {name: context.params[name] for name in typed}


def _flag(option: Option) -> click.Option:
    if option.kind is kinds.SWITCH:
        return click.Option([f"--{option.key}"], is_flag=True, help=option.help)
    choices, placeholder, text = option.kind.choices, option.kind.placeholder, option.help
    if option.name == "provider":
        choices = tuple(each.name for each in providers.registered())
        placeholder = f"[{'|'.join(choices)}]"
    if default := option.default:
        is_a_time = option.kind in (kinds.DURATION, kinds.TIME_LIMIT)
        text += f"  [default: {durations.show(default) if is_a_time else default}]"
    is_a_path = option.kind in (kinds.PATH, kinds.FILE, kinds.FOLDER)
    return click.Option(
        [f"--{option.key}", option.name],
        type=options.Parsed(option.key, partial(settings.parse, option)),
        multiple=option.is_repeatable,
        metavar=placeholder,
        help=text,
        shell_complete=options.files if is_a_path else partial(_complete, choices),
    )


def _complete(choices: tuple[str, ...], _: object, __: object, typed: str) -> list[CompletionItem]:
    return [CompletionItem(choice) for choice in choices if choice.startswith(typed.lower())]
