"""The scenario file: stock, prices, images, hosts and faults."""

from __future__ import annotations

import dataclasses
import fnmatch
import json
import re
import tomllib
import types
import typing
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import cattrs
import cattrs.cols
import cattrs.gen

from podguard_entrypoint.errors import UsageError

from ...system import text

PULL_ERRORS = {
    "pull-fails": "failed to pull image: context deadline exceeded",
    "pull-cut": "error pulling image: unexpected EOF",
    "pull-unauthorized": "Error response from daemon: unauthorized: authentication required",
    "host-disk-full": "failed to register layer: write /usr/lib: no space left on device",
}
HOST_FAULTS = (
    *("unknown-error", "fabric", "hang", "ecc", "ecc-in-job", "wrong-results", "memory-taken"),
    *("no-memory", "missing-gpu", "nccl-hang", "never-starts", "port-closed", "restart-loop"),
    *("breaks-in-job", "bad-volume", *PULL_ERRORS),
    *(
        "ecc-under-load",
        "nan-under-load",
        "wrong-once",
        "bad-memory",
        "bad-second-gpu",
        "nvml-hang",
    ),
    *("broken-p2p", "broken-nvls", "broken-links", "spins", "memory-cached"),
    *(
        "slow",
        "power-brake",
        "overheats",
        "power-capped",
        "narrow-pcie",
        "slow-network",
        "no-network",
    ),
)
API_FAULTS = (
    *("create-500", "create-timeout", "create-late", "create-fails"),
    *("no-capacity", "declined", "forbidden-gpu", "unknown-gpu"),
    *("slow-log", "pod-key-refused", "cloudflare"),
    *("rate-limit", "outage", "expired-key", "delete-fails", "delete-ignored", "stop-refused"),
    *("start-refused", "two-factor", "search-quota", "deprecated", "bid-left-behind"),
)
PROXY_FAULTS = ("proxy-404", "proxy-502", "proxy-524", "proxy-cut", "proxy-chunks")
POD_FAULTS = ("restart", "restart-wiped", "pod-lost", "pod-stopped", "outbid", "container-dies")
_TYPES = {
    str: "text in quotes",
    float: "a number",
    int: "a whole number",
    bool: "true or false",
    list: "a list",
    dict: "a table",
}
_DRIVERS = {
    "11.8": "520.61.05",
    "12.2": "535.183.01",
    "12.4": "550.144.03",
    "12.6": "560.35.03",
    "12.8": "570.124.06",
    "13.0": "580.65.06",
}


@dataclass(frozen=True)
class HostSpec:
    cuda: str = "13.0"
    datacenter: str = "EU-RO-1"
    fault: str = ""
    card: str = ""
    """The GPU that it really has, if that is not the one on offer."""
    pull_seconds: float = 0
    """By how much a new pod takes longer to start there."""
    ram_gb: float = 50
    cpus: int = 8
    watts: float = 350
    """Its GPUs' power limit, which Vast.ai shows. The fault `power-capped` is a hidden one."""
    reliability: float = 0.99
    """This and the next two are what Vast.ai says of it."""
    megabits: float = 900
    contract_hours: float = 2000

    @property
    def driver(self) -> str | None:
        return _DRIVERS.get(self.cuda)


@dataclass(frozen=True)
class GpuSpec:
    id: str
    price: float
    stock: str = "HIGH"
    cloud: str = "secure"
    traffic_price: float = 0.004
    upload_price: float = 0.004
    hosts: tuple[HostSpec, ...] = (HostSpec(), HostSpec(datacenter="US-TX-3"))


@dataclass(frozen=True)
class ImageSpec:
    name: str = "*"
    torch: str = ""
    targets: str = "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"
    require_cuda: str = ""
    python: bool = True
    size_gb: float = 9.0
    cpu: str = "amd64"
    private: bool = False
    env: tuple[str, ...] = ()
    """The NAME=VALUE words that it sets."""
    torch_family: bool = False
    """Whether it has the torchvision and torchaudio of its torch."""
    pip: bool = False
    """Whether it has pip, if it has no torch."""
    old_uv: bool = False
    """Whether the uv on its PATH is 0.9.0."""


@dataclass(frozen=True)
class Fault:
    kind: str
    times: int = 1
    skip: int = 0
    when: str = ""
    delay: float = 0


@dataclass(frozen=True)
class Volume:
    id: str
    datacenter: str = "EU-RO-1"
    chmod: bool = True


@dataclass(frozen=True)
class Scenario:
    provider: str = "runpod"
    balance: float = 100
    boot_seconds: float = 1
    first_kernel_seconds: float = 0.2
    listing_lag_seconds: float = 0.5
    page_size: int = 1000
    calls_per_minute: int = 180
    call_gap_scale: float = 1
    gpus: tuple[GpuSpec, ...] = ()
    images: tuple[ImageSpec, ...] = ()
    volumes: tuple[Volume, ...] = ()
    faults: tuple[Fault, ...] = ()

    def image(self, name: str) -> ImageSpec | None:
        return next((image for image in self.images if fnmatch.fnmatchcase(name, image.name)), None)


@cache
def cards() -> dict[str, dict[str, Any]]:
    return dict(json.loads(Path(__file__).with_name("cards.json").read_text()))


def text_of(name: str | None) -> str:
    """Return a scenario file's text once it has proved valid, or nothing for the default one."""
    content = text.read(Path(name)) if name else ""
    parse(content, name or "")
    return content


def parse(content: str, name: str = "the scenario") -> Scenario:
    """Read a scenario's text. What a scenario leaves out is as in the default one."""
    default = tomllib.loads(Path(__file__).with_name("default.toml").read_text())
    given = text.parse_toml(content, name)
    try:
        scenario = _converter().structure(default | given, Scenario)
        _check(scenario)
    except cattrs.BaseValidationError as errors:
        problem = cattrs.transform_error(errors, "", _describe)[0].replace(" @ .", " at ")
        raise UsageError(f"{name}: {problem.removesuffix(' @ ')}") from None
    except ValueError as error:
        raise UsageError(f"{name}: {error}") from None
    return scenario


def level(cuda: str) -> tuple[int, ...]:
    return tuple(int(part) for part in cuda.split(".")) if cuda else ()


@cache
def _converter() -> cattrs.Converter:
    """Return a converter that takes no unknown key, and no value of another type."""

    def exactly(value: Any, kind: Any) -> Any:
        if type(value) is kind or (kind is float and type(value) is int):
            return value
        raise ValueError(f"expected {_TYPES[kind]}, not {value!r},")

    def each(value: Any, kind: Any) -> Any:
        item, _ = typing.get_args(kind)
        as_list: Any = types.GenericAlias(list, item)
        read = cattrs.cols.list_structure_factory(as_list, converter)
        return tuple(read(exactly(value, list), as_list))

    def table(kind: Any) -> Any:
        read = cattrs.gen.make_dict_structure_fn(kind, converter, _cattrs_forbid_extra_keys=True)
        return lambda value, _: read(exactly(value, dict), kind)

    converter = cattrs.Converter()
    for plain in (str, int, float, bool):
        converter.register_structure_hook(plain, exactly)
    converter.register_structure_hook_func(cattrs.cols.is_sequence, each)
    converter.register_structure_hook_factory(dataclasses.is_dataclass, table)
    return converter


def _describe(error: BaseException, _: Any) -> str:
    if isinstance(error, cattrs.ForbiddenExtraKeysError):
        known = ", ".join(field.name for field in dataclasses.fields(error.cl))
        return f"there is no key {min(error.extra_fields)!r} (only {known})"
    return "a value is missing" if isinstance(error, KeyError) else str(error)


def _check(scenario: Scenario) -> None:
    hosts = [host for gpu in scenario.gpus for host in gpu.hosts]
    choices = (
        ("provider", [scenario.provider], ("runpod", "vast")),
        (
            "GPU id",
            [g.id for g in scenario.gpus] + [h.card for h in hosts if h.card],
            tuple(cards()),
        ),
        ("stock", [gpu.stock for gpu in scenario.gpus], ("NONE", "LOW", "MEDIUM", "HIGH")),
        ("cloud", [gpu.cloud for gpu in scenario.gpus], ("secure", "community")),
        ("host fault", [host.fault for host in hosts if host.fault], HOST_FAULTS),
        (
            "API, proxy or pod fault (a host's goes under gpus.hosts)",
            [fault.kind for fault in scenario.faults],
            API_FAULTS + PROXY_FAULTS + POD_FAULTS,
        ),
    )
    for what, values, allowed in choices:
        for value in values:
            if value not in allowed:
                raise ValueError(f"there is no {what} {value!r}; choose from {', '.join(allowed)}")
    for level in [h.cuda for h in hosts] + [i.require_cuda or "0.0" for i in scenario.images]:
        if not re.fullmatch(r"\d+\.\d+", level):
            raise ValueError(f'a CUDA version looks like "12.8", not {level!r}')
    for image in scenario.images:
        if not re.fullmatch(r"(\d+\.\d+\.\d+\+(cu\d{2,3}|cpu))?", image.torch):
            raise ValueError(f'torch looks like "2.4.1+cu124", not {image.torch!r}')
