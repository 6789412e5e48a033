"""The first code on a user's machine. It fetches this package if need be, and runs a module of it.

The launcher sends this file's text, so it imports nothing of ours until the package is there.
"""

import importlib
import os
import sys

RUNS = ".podguard-runs"
READY, WANTS_CODE, CANNOT = "podguard: ready", "podguard: send the code", "podguard: cannot:"


def fetch(code: str) -> None:
    import io
    import shutil
    import tempfile
    import zipfile

    print(f"\n{WANTS_CODE}", flush=True)
    packed = sys.stdin.buffer.read(int(sys.stdin.buffer.readline()))
    new = tempfile.mkdtemp(prefix="code-", dir=os.path.dirname(code))
    try:
        zipfile.ZipFile(io.BytesIO(packed)).extractall(new)
        os.rename(new, code)
    except OSError:
        shutil.rmtree(new)
        if not os.path.isdir(code):  # or another connection was quicker
            raise


def main(parent: str, version: str, module: str, *arguments: str) -> None:
    runs = os.path.join(os.path.realpath(os.path.expanduser(parent or "~")), RUNS)
    code = os.path.join(runs, f"code-{version}")
    try:
        os.makedirs(runs, 0o700, exist_ok=True)
        if os.lstat(runs).st_uid != os.getuid():
            raise PermissionError(0, "it is another user's")
        os.chmod(runs, 0o700)
        if not os.path.isdir(code):
            fetch(code)
        os.utime(code)
    except OSError as error:
        print(f"\n{CANNOT} {runs} cannot be used: {error.strerror}", flush=True)
        return
    sys.path[0] = code
    importlib.import_module(f"podguard_entrypoint.machine.{module}").main(runs, *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
