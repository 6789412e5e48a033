"""podguard rents a GPU that can run your image, proves it, and leaves nothing billing.

`check` and `serverless.register` are the only public names. Everything else is private.
"""

from __future__ import annotations

TYPE_CHECKING = False  # importing typing would slow `podguard --help` down
if TYPE_CHECKING:
    import os
    from collections.abc import Iterable

    from podguard_entrypoint.report import Report

__all__ = ["check"]


def check(
    *,
    python: str | os.PathLike[str] | None = None,
    static: bool = False,
    require: Iterable[str] = (),
    smoke: str | None = None,
    strict: bool = False,
) -> Report:
    """Run the gate on this machine, as `podguard check` does, without importing torch here.

    A GPU that fails raises nothing. The report has `verdict`, `blame`, `exit_code`, `to_json()`
    and `findings`, each with `check`, `status`, `message` and `fix`.

    Args:
        python: The Python whose packages to check. By default, the one that calls this.
        static: Run no kernels.
        require: Packages, binaries or folders that must be present and run on the GPU.
        smoke: A shell command that must succeed too.
        strict: Fail on warnings.

    Raises:
        ValueError: An argument names something that does not exist.
    """
    import sys

    from podguard_entrypoint.gate import Options, run_gate

    options = Options(
        python=str(python or sys.executable),
        kernels="none" if static else "all",
        require=(require,) if isinstance(require, str) else tuple(require),
        smoke=smoke,
        strict=strict,
    )
    return run_gate(options)
