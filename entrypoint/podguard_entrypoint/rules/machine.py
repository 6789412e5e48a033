"""The GPU, driver and settings that code is judged against."""

from __future__ import annotations

from typing import NamedTuple

from .. import versions
from ..facts import Driver, Gpu
from .fit import DEFAULT_LOADER, Loader


class Machine(NamedTuple):
    gpu: Gpu
    driver: Driver = Driver()
    loader: Loader = DEFAULT_LOADER

    @property
    def driver_label(self) -> str:
        level, version = versions.show(self.driver.cuda), self.driver.version
        return f"driver {version} (CUDA {level})" if version else f"a driver for CUDA {level}"
