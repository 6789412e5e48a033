"""Reading the whole torch 2.4.1 wheel as a layer in a real registry."""

import contextlib
import tempfile
from functools import partial
from pathlib import Path

from tests.support import parts
from tests.support.registries import Registry, wheel_as_layer

from .measuring import SCRIPTS, Row, faster, once, side_by_side


def measure():
    layer = wheel_as_layer(parts.part("wheels/torch-2.4.1*"))
    Path("layer.tgz").write_bytes(layer)
    with contextlib.closing(Registry(Path.cwd(), password=False)) as registry:
        inspect = partial(
            once, SCRIPTS / "podguard", "inspect", registry.push("torch:1", [layer]), "--deep"
        )

        def from_nothing():
            return inspect(env={"PODGUARD_HOME": tempfile.mkdtemp(dir=".")})

        costs = side_by_side(
            from_nothing, partial(once, "sh", "-c", "gzip -dc layer.tgz | tar t"), times=1
        )
        yield faster("`inspect --deep`; against `gzip -dc` and `tar t`", *costs, 1, 100)
        (again,) = side_by_side(inspect)
        yield Row(
            "The same again",
            str(again),
            "",
            f"{again.seconds:.2f} s",
            "under 0.5 s",
            again.seconds < 0.5,
        )
