"""`inspect` on real wheels whose targets only their binaries show."""

import sys
import tempfile
import zipfile
from functools import partial
from pathlib import Path

from tests.support import parts

from .measuring import SCRIPTS, Row, once, side_by_side


def packed_again(package):
    """The wheel of a package that is among the parts only as it is installed."""
    folder = parts.part(f"packages/{package}")
    wheel = Path(package.replace("==", "-") + "-py3-none-linux_x86_64.whl")
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for path in sorted(folder.rglob("*")):
            if path.is_file() and path.suffix != ".pyc":
                archive.write(path, path.relative_to(folder))
    return wheel


def unpack(wheel):
    with tempfile.TemporaryDirectory(dir=".") as folder:
        return once(sys.executable, "-m", "zipfile", "--extract", wheel, folder)


def measure():
    for wheel, exit_code in (
        (packed_again("vllm==0.11.0"), 0),
        # All of its libraries are read, but without a torch to choose one there is no verdict.
        (parts.part("wheels/bitsandbytes-0.45.0*linux*"), 89),
        (parts.part("wheels/xformers*"), 0),
    ):
        name = wheel.name.partition("-")[0]
        inspect = partial(once, SCRIPTS / "podguard", "inspect", wheel, exit_code=exit_code)
        ours, baseline = side_by_side(inspect, partial(unpack, wheel), times=3)
        ratio = ours.seconds / baseline.seconds
        yield Row(
            f"`inspect` the wheel of {name}, {wheel.stat().st_size / 1e6:.0f} MB; "
            "against unpacking it",
            str(ours),
            f"{baseline.seconds:.3g} s",
            f"{ratio:.2f} times as long",
            "at most 2, under 100 MiB",
            ratio <= 2 and ours.mib < 100,
        )
