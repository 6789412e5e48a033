"""This machine's own GPUs."""

from __future__ import annotations

from dataclasses import replace

from ...model.offer import Endpoint
from .. import machines
from ..registration import Registration

REGISTRATION = Registration(
    "local",
    lambda _: Endpoint("local"),
    machines.connect,
    capabilities=replace(machines.OF_A_MACHINE, answers_at_once=True),
    reach=machines.reach,
    variables=("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"),
)
