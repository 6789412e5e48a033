"""Hands `schedule tick` to systemd, launchd or cron."""

from __future__ import annotations

import os
import plistlib
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from podguard_entrypoint.errors import UsageError

from ...system import home

_NAME = "podguard-tick"
_PRIVATE_ON_MACOS = ("Desktop", "Documents", "Downloads")
_TICK = (sys.executable, "-P", "-m", "podguard", "schedule", "tick")


@dataclass(frozen=True)
class Installation:
    files: dict[Path, str] = field(default_factory=dict)
    commands: tuple[tuple[str, ...], ...] = ()
    cron_line: str | None = None
    note: str = ""


def usual_scheduler() -> str:
    if sys.platform == "darwin":
        return "launchd"
    has_session = (
        shutil.which("systemctl") and _run("systemctl", "--user", "show-environment")[0] == 0
    )
    return "systemd" if has_session else "cron"


def cautions_for(folder: str) -> Iterator[str]:
    """Say why this system's scheduler may be unable to read a project."""
    if sys.platform != "darwin":
        return
    for name in _PRIVATE_ON_MACOS:
        if Path(folder).resolve().is_relative_to(Path.home().resolve() / name):
            yield (
                f"macOS may not let launchd or cron read ~/{name}, and every slot would then fail. "
                f"Move the project elsewhere, or give {os.path.realpath(sys.executable)} Full Disk "
                "Access in System Settings."
            )


def describe(scheduler: str) -> Installation:
    """Describe the timer that runs `schedule tick`.

    Schedulers give a job next to no environment, so what it needs is spelt out; keys are not.
    """
    env = {"HOME": str(Path.home()), "PODGUARD_HOME": str(home.home()), "PATH": os.defpath}
    env["PATH"] = os.pathsep.join(["/usr/local/bin", "/opt/homebrew/bin", env["PATH"]])
    if os.environ.get("XDG_CONFIG_HOME"):
        env["XDG_CONFIG_HOME"] = os.environ["XDG_CONFIG_HOME"]
    return {"systemd": _systemd, "launchd": _launchd, "cron": _cron}[scheduler](env)


def install(installation: Installation) -> None:
    try:
        for path, content in installation.files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)
    except OSError as error:
        raise UsageError(f"cannot write {error.filename}: {error.strerror}") from None
    for command in installation.commands:
        _must_run(*command)
    if installation.cron_line:
        status, table = _run("crontab", "-l")
        if status and "no crontab" not in table.lower():  # never overwrite what cannot be read
            raise UsageError(f"cannot read the crontab: {table.strip()}")
        kept = [
            line for line in table.splitlines() if not status and not line.endswith(f"# {_NAME}")
        ]
        _must_run("crontab", "-", text="\n".join([*kept, installation.cron_line, ""]))


def _systemd(env: dict[str, str]) -> Installation:
    def quoted(word: str) -> str:
        return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'

    folder = Path(env.get("XDG_CONFIG_HOME") or Path.home() / ".config", "systemd", "user")
    service = (
        "[Unit]\nDescription=Start podguard's scheduled runs\n\n[Service]\nType=oneshot\n"
        f"Environment={' '.join(quoted(f'{name}={value}') for name, value in env.items())}\n"
        f"ExecStart={' '.join(map(quoted, _TICK))}\n"
        "TimeoutStartSec=30min\n"
        "# The supervisors of the runs outlive the tick that starts them.\nKillMode=process\n"
    )
    timer = (
        "[Unit]\nDescription=Start podguard's scheduled runs\n\n"
        "[Timer]\nOnCalendar=minutely\nAccuracySec=5s\n\n[Install]\nWantedBy=timers.target\n"
    )
    return Installation(
        {folder / f"{_NAME}.service": service, folder / f"{_NAME}.timer": timer},
        (
            ("systemctl", "--user", "daemon-reload"),
            ("systemctl", "--user", "enable", "--now", f"{_NAME}.timer"),
        ),
        note="To keep it going while you are logged out, run `loginctl enable-linger`.",
    )


def _launchd(env: dict[str, str]) -> Installation:
    path = Path.home() / "Library" / "LaunchAgents" / f"{_NAME}.plist"
    job = {
        "Label": _NAME,
        "ProgramArguments": list(_TICK),
        "EnvironmentVariables": env,
        "StartInterval": 60,
        "AbandonProcessGroup": True,
        **dict.fromkeys(("StandardOutPath", "StandardErrorPath"), str(home.home() / "tick.log")),
    }
    return Installation(
        {path: plistlib.dumps(job).decode()}, (("launchctl", "load", "-w", str(path)),)
    )


def _cron(env: dict[str, str]) -> Installation:
    command = shlex.join(
        ["/usr/bin/env", *(f"{name}={value}" for name, value in env.items()), *_TICK]
    )
    line = f"{command} >>{shlex.quote(str(home.home() / 'tick.log'))} 2>&1"
    return Installation(cron_line="* * * * * " + line.replace("%", "\\%") + f" # {_NAME}")


def _run(*command: str, text: str = "") -> tuple[int, str]:
    try:
        done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return 127, f"{command[0]} cannot be run"
    return done.returncode, done.stderr if done.returncode else done.stdout


def _must_run(*command: str, text: str = "") -> None:
    status, output = _run(*command, text=text)
    if status:
        raise UsageError(f"`{shlex.join(command)}` failed: {' '.join(output.split())}")
