"""The `podguard` command. A subcommand's module is imported only when it is used."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import sys
from typing import NoReturn

import click

from podguard_entrypoint import __version__
from podguard_entrypoint.errors import PodguardError

# Each command's module in this package, and its line in the help.
_COMMANDS = {
    "run": ("run", "Rent a GPU that can run the job, prove it, run it, delete it."),
    "dev": ("dev", "Open a shell on a proven pod that has the project."),
    "check": ("check", "Prove that this machine's GPUs can run its PyTorch."),
    "inspect": ("inspect", "Show what a build holds and which GPUs run it."),
    "recommend": ("recommend", "Print the pip command for a PyTorch that runs on a GPU."),
    "explain": ("explain", "Give the cause and cure of an error log."),
    "gpus": ("gpus", "List a provider's offers, with prices and verdicts."),
    "ps": ("runs", "List runs and what they have cost."),
    "logs": ("runs", "Print a run's output."),
    "attach": ("runs", "Watch a run and collect its results."),
    "ssh": ("ssh", "Open a shell in a run's pod; scp, rsync and VS Code too."),
    "exec": ("pod_access", "Run a command beside the job."),
    "cp": ("pod_access", "Copy files out of a run's pod, or into it."),
    "port": ("pod_access", "Open a port of a run's pod on this machine."),
    "extend": ("extend", "Give new limits to a run, a batch or a waiting pod."),
    "cancel": ("runs", "End a run, collecting what there is."),
    "sweep": ("runs", "Delete orphaned pods and resume runs without an owner."),
    "schedule": ("schedule", "Manage recurring runs."),
    "wrap": ("wrap", "Copy an image, with the gate as its ENTRYPOINT."),
    "k8s": ("k8s", "Add the gate and a node affinity to a Kubernetes manifest."),
}
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # at Python's 700, a tenth of the start goes on looking
_NEED_NO_PROVIDER = ("check", "inspect", "recommend", "explain", "k8s")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        if cmd_name not in _NEED_NO_PROVIDER and sys.platform == "win32":
            raise click.UsageError(f"podguard {cmd_name} needs Linux or macOS; use it from WSL")
        module = importlib.import_module(f"{__name__}.{_COMMANDS[cmd_name][0]}")
        commands = (item for item in vars(module).values() if isinstance(item, click.Command))
        return next(command for command in commands if command.name == cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, text) for name, (_, text) in _COMMANDS.items()])


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="podguard", message="%(prog)s %(version)s")
def podguard() -> None:
    """Run GPU jobs only on hardware that can run them, and leave nothing billing."""


def main() -> NoReturn:
    """Run a command, which returns its exit code. Every error becomes one line."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        exit_code = podguard.main(prog_name="podguard", standalone_mode=False)
        if sys.stdout:
            sys.stdout.flush()
        sys.exit(exit_code)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.ClickException as error:
        _fail(" ".join(error.format_message().split()), error.exit_code)
    except PodguardError as error:
        _fail(str(error), error.exit_code)
    except click.Abort:
        sys.exit(130)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try it again as it exits
        if isinstance(error, BrokenPipeError):
            sys.exit(1)
        _fail(_describe(error), 2)


def _describe(error: OSError) -> str:
    try:
        os.getcwd()
    except FileNotFoundError:
        return "the current folder has been deleted; change to another"
    return f"cannot use {error.filename or 'a file or standard output'}: {error.strerror or error}"


def _fail(message: str, exit_code: int) -> NoReturn:
    with contextlib.suppress(OSError):
        print(f"podguard: {message}", file=sys.stderr)
    sys.exit(exit_code)
