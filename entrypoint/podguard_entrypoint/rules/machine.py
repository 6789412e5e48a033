"""The GPU, driver and settings that code is judged against."""

from __future__ import annotations

from typing import NamedTuple

from ..facts import Driver, Gpu
from .fit import DEFAULT_LOADER, Loader


class Machine(NamedTuple):
    gpu: Gpu
    driver: Driver = Driver()
    loader: Loader = DEFAULT_LOADER

    @property
    def driver_label(self) -> str:
        level = ".".join(map(str, self.driver.cuda))
        return (
            f"driver {self.driver.version} (CUDA {level})"
            if self.driver.version
            else f"a driver for CUDA {level}"
        )
