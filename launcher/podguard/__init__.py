"""podguard rents a GPU that can run your image, proves it, and leaves nothing billing.

The names in `__all__` and `serverless.register` are public. Everything else is private.
"""

from __future__ import annotations

TYPE_CHECKING = False  # importing typing would slow `podguard --help` down
if TYPE_CHECKING:
    import os
    from collections.abc import Iterable

    from podguard_entrypoint.errors import PodguardError
    from podguard_entrypoint.gate.report import Report

    from .api import RunHandle, get_run, launch

__all__ = ["PodguardError", "RunHandle", "check", "get_run", "launch"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import the launcher only for those who use it. `check` also runs where it cannot."""
        if name not in __all__:
            raise AttributeError(f"module 'podguard' has no attribute {name!r}")
        if name == "PodguardError":
            from podguard_entrypoint import errors as home
        else:
            from . import api as home
        return getattr(home, name)

    def __dir__() -> list[str]:
        return [*__all__]


def check(
    *,
    python: str | os.PathLike[str] | None = None,
    static: bool = False,
    require: Iterable[str] = (),
    smoke: str | None = None,
    strict: bool = False,
    allow: Iterable[str] = (),
) -> Report:
    """Run the gate on this machine, as `podguard check` does, without importing torch here.

    A GPU that fails raises nothing. The report has `verdict`, `blame`, `exit_code`, `to_json()`
    and `findings`, each with `check`, `status`, `message` and `fix`. Its `variables` are those
    that a job needs on this machine, such as a switch for NCCL.

    Args:
        python: The Python whose packages to check. By default, the one that calls this.
        static: Run no kernels.
        require: Packages, binaries or folders that must be present and run on the GPU.
        smoke: A shell command that must succeed too.
        strict: Fail on warnings.
        allow: The checks whose findings only warn.

    Raises:
        ValueError: An argument names something that does not exist.
    """
    import sys

    from podguard_entrypoint.gate.allowances import checks_in
    from podguard_entrypoint.gate.check import Options, run_gate

    options = Options(
        python=str(python or sys.executable),
        kernels="none" if static else "all",
        require=(require,) if isinstance(require, str) else tuple(require),
        smoke=smoke,
        strict=strict,
        allow=checks_in([allow] if isinstance(allow, str) else allow),
    )
    return run_gate(options)
