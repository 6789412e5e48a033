"""Runs the uv program at home: for a limited time, and with a Python that can build nothing."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import time
import venv
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from podguard_entrypoint import pip_settings as settings

from ...system import cache
from ...system.trace import passing_over
from .indexes import Indexes, without_logins

_SECONDS_FOR_ALL = 120
_ABOUT_THIS_MACHINE = ("UV_NATIVE_TLS", "UV_SYSTEM_CERTS")
_NOT_PASSED_ON = ("PIP_", "UV_", "PYTHON", "VIRTUAL_ENV", "CONDA_PREFIX", "FORCE_COLOR")
_HTTP_LIMITS = {"UV_HTTP_CONNECT_TIMEOUT": "3", "UV_HTTP_TIMEOUT": "5", "UV_HTTP_RETRIES": "1"}
# uv's --no-build would hide every release without a wheel. So uv may start a build, but its Python
# then only says where the release was unpacked, and exits before any of the release's code runs.
_BUILD_NOTHING = (
    'import os, sys; "get_interpreter_info" in "".join(sys.orig_argv) or '
    '(os.write(2, os.fsencode(f"unpacked in {os.getcwd()}\\n")), os._exit(1))\n'
)


class UnansweredError(Exception):
    """uv could not say whether the requirements can be met."""


class NoSolutionError(Exception):
    """The requirements cannot be met; the message is uv's reasoning."""


class NeedsBuildError(UnansweredError):
    def __init__(self, release: str, folder: Path) -> None:
        super().__init__(f"only building {without_logins(release)} would tell its dependencies")
        self.release = release
        self.folder = folder


class NoHashError(UnansweredError):
    def __init__(self, url: str) -> None:
        super().__init__(f"the index gives no hash of {without_logins(url)}")
        self.url = url


class Uv:
    def __init__(self, scratch: Path, indexes: Indexes) -> None:
        self.scratch = scratch
        self._indexes = indexes
        self._deadline = time.monotonic() + _SECONDS_FOR_ALL

    def run(self, arguments: Sequence[str], folder: Path, seconds: float = 60) -> str:
        """Return what a command prints."""
        from uv import find_uv_bin

        seconds = min(seconds, max(self._deadline - time.monotonic(), 1))
        try:
            command = [find_uv_bin(), *arguments, "--python", self._python, "--color", "never"]
            output, errors, exit_code = _execute(command, folder, self._env, seconds)
        except subprocess.TimeoutExpired:
            raise UnansweredError(f"no answer came in {seconds:.0f} s") from None
        except OSError as error:
            raise UnansweredError(f"uv cannot be run: {error}") from None
        if exit_code:
            raise _error_in(errors)
        return output

    @cached_property
    def _python(self) -> str:
        folder = self.scratch / "python"
        venv.create(folder, symlinks=True)
        for packages in folder.glob("lib/python*/site-packages"):
            (packages / "build_nothing.pth").write_text(_BUILD_NOTHING)
            return str(folder / "bin" / "python")
        raise UnansweredError("this Python cannot make an environment")

    @cached_property
    def _env(self) -> dict[str, str]:
        own = {
            name: value
            for name, value in os.environ.items()
            if name in _ABOUT_THIS_MACHINE or not name.startswith(_NOT_PASSED_ON)
        }
        variables = self._indexes.variables
        env = settings.configure(
            settings.settings_in(variables), own | variables, str(self.scratch)
        )
        return (
            env
            | _HTTP_LIMITS
            | {
                "XDG_CONFIG_HOME": str(self.scratch / "none"),  # the pod lacks the user's uv.toml
                "UV_CACHE_DIR": str(cache.folder() / "uv"),
                "UV_PYTHON_DOWNLOADS": "never",
                "UV_NO_WRAP": "1",
                "GIT_TERMINAL_PROMPT": "0",
            }
        )


def _execute(
    command: list[str], folder: Path, env: dict[str, str], seconds: float
) -> tuple[str, str, int]:
    """Run a command without a terminal, at which git or ssh could ask for a password."""
    with subprocess.Popen(
        command,
        cwd=folder,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            return *process.communicate(timeout=seconds), process.returncode
        except BaseException:
            with passing_over(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            raise


def _error_in(output: str) -> Exception:
    release = re.search(r"Failed to (?:download and )?build `([^`]+)`", output)
    if unpacked := re.search(r"unpacked in (.+)", output):
        return NeedsBuildError(release[1] if release else "it", Path(unpacked[1]))
    if unhashed := re.search(r"`([^`]+)` to compute missing hashes", output):
        return NoHashError(unhashed[1])
    text = without_logins(output[max(output.find("error:"), 0) :])
    if "No solution found" in text and "could not be queried" not in text:
        reasons = re.sub(r"cause:|(?<=\w)\{[^}]*\}", "", text.partition("\n")[2])  # {markers}
        return NoSolutionError(" ".join(reasons.split()))
    lines = re.findall(r"(?m)^\s*(?:error|cause|hint): (.+)", text) or [text.strip()]
    if "Git operation failed" in text:
        return UnansweredError("git could not fetch it")
    said = dict.fromkeys((lines[0], lines[-1]))
    return UnansweredError(": ".join(" ".join(line.split()).rstrip(".") for line in said)[:400])
