"""GPU models, found by the names that people, drivers and providers give them."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from ...errors import UsageError
from .. import targets
from . import load

NOTABLY_MORE = 1.2
"""The factor by which the next size of memory exceeds a card's, however that is rounded."""

_BRANDS = {"nvidia", "amd", "geforce", "tesla", "instinct", "radeon", "generation", "gpu"}
# "rtx4090" and "3080ti" come apart; "a10g", "l40s" and "mi300x" are each one word.
_SEAMS = re.compile(
    r"(?<=[rg]tx)(?=\d|a\d|pro)|(?<=rx)(?=\d)|(?<=pro)(?=\d)|(?<=\d)(?=ti|xt|ada|su|gre)"
)


class Model(NamedTuple):
    name: str
    arch: str
    generation: str = ""
    vram_gb: tuple[int, ...] = ()
    common: bool = False
    arm_host: bool = False
    confirmed: bool = True


class Figures(NamedTuple):
    """What others have measured on a good card of some model. 0 is for unknown."""

    tflops: float = 0
    memory_gb_per_s: float = 0
    host_copy_gb_per_s: float = 0
    all_reduce_gb_per_s: float = 0


class UnknownGpuError(UsageError):
    """The table has no such GPU."""


def words(name: str) -> tuple[str, ...]:
    """Split a name into the words that tell models apart."""
    found = re.findall(r"[a-z0-9]+", _SEAMS.sub(" ", name.lower()))
    return tuple(word for word in found if word not in _BRANDS)


@lru_cache(maxsize=None)
def models() -> tuple[Model, ...]:
    return tuple(
        Model(
            row["name"],
            row["arch"],
            row["generation"],
            tuple(row["vram_gb"]),
            row.get("common", False),
            row.get("arm_host", False),
            "arch" not in row.get("unconfirmed", ()),
        )
        for row in load("gpus")["gpus"]
    )


@lru_cache(maxsize=1024)
def identify(name: str) -> Model | None:
    """Return the model with the longest spelling inside a full name, such as a driver reports."""
    given = words(name)
    inside = [(len(spelling), m) for spelling, m in _spellings() if _holds(given, spelling)]
    return max(inside, key=lambda pair: pair[0])[1] if inside else None


def resolve(text: str) -> Model:
    """Return the model that a person means by `4090`, `rtx-4090`, `sm_89` or a full name."""
    if "," in text:
        raise UsageError(f"name one GPU here, not the list {text!r}")
    arch = targets.parse_list(text)
    if arch and len(arch) == 1 and not arch[0].startswith("compute"):
        return Model(arch[0], arch[0])
    choices = matching(text)
    if len({model.arch for model in choices}) > 1:
        listed = ", ".join(f"{model.name} ({model.arch})" for model in choices[:12])
        rest = ", ..." if len(choices) > 12 else ""
        raise UsageError(f"GPU {text!r} is ambiguous; name one of: {listed}{rest}")
    if not choices:
        raise UnknownGpuError(f"unknown GPU {text!r}{_suggestion(text)}")
    return choices[0]


def matching(text: str) -> list[Model]:
    """Return the models that `text` may stand for, the plainest first."""
    given = words(text)
    if not given:
        return []
    exact = [model for spelling, model in _spellings() if spelling == given]
    exact = exact or [model for model in models() if (model.generation.lower(),) == given]
    wider = sorted(
        ((spelling, m) for spelling, m in _spellings() if set(given) <= set(spelling)),
        key=lambda pair: len(pair[0]),
    )
    full = identify(text)
    return list(dict.fromkeys(exact or [m for _, m in wider] or ([full] if full else [])))


def figures_of(name: str) -> Figures:
    """Go by a driver's whole name: a laptop's, a slice's or another form of a model is slower."""
    table = load("figures")
    rows = (row for row in table["gpus"] if words(name) in map(words, row["names"]))
    if (row := next(rows, None)) is None:
        return Figures()
    found = {field: row[field][0] for field in row.keys() & set(Figures._fields)}
    floor = row.get("memory_floor_gb_per_s", [0])[0]
    return Figures(**found, memory_gb_per_s=floor / table["share_of_a_good_card_in_a_floor"])


def spellings_of(model: Model) -> list[str]:
    return [" ".join(spelling) for spelling, each in _spellings() if each == model]


def short_name(name: str) -> str:
    return re.sub(r"^((NVIDIA|AMD|GeForce|Tesla|Instinct|Radeon(?= RX)) +)+", "", name)


@lru_cache(maxsize=None)
def _spellings() -> tuple[tuple[tuple[str, ...], Model], ...]:
    return tuple(
        (words(name), model)
        for row, model in zip(load("gpus")["gpus"], models())
        for name in (row["name"], *row.get("aliases", ()))
    )


def _holds(whole: tuple[str, ...], part: tuple[str, ...]) -> bool:
    return any(whole[start : start + len(part)] == part for start in range(len(whole)))


def _suggestion(text: str) -> str:
    import difflib

    names = {" ".join(spelling): model for spelling, model in _spellings()}
    names.update({key[4:]: model for key, model in names.items() if key.startswith("rtx ")})
    near = difflib.get_close_matches(" ".join(words(text)), names, n=8, cutoff=0.7)
    likely = sorted(dict.fromkeys(names[key] for key in near), key=lambda model: not model.common)
    if not likely:
        return "; give a model such as A40, or an architecture such as sm_86 or gfx942"
    return f"; did you mean {' or '.join(short_name(model.name) for model in likely[:3])}?"
