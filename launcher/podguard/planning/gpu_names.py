"""The GPUs that a user names, and whether an offer is one of them."""

from __future__ import annotations

import re

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.gate import targets
from podguard_entrypoint.gate.tables import gpus

from .. import providers
from ..model.offer import Offer

_OTHER_MODEL = {"ti", "super", "d", "laptop", "mig", "sff", "xt", "xtx"}
_SAYS_NOTHING = {"quadro", "lovelace", "tensor", "core"}
_FORM = re.compile(r"pcie|sxm|nvl|\d+gb|server|workstation|max")
_DETAIL = re.compile(r"mig|\dg|hbm\de?|oam|fhhl|ac|edition|q")
_COUNTED = (
    r"(?P<count>\d{1,2}) ?[x*\u00d7] ?(?P<name>.+)",
    r"(?P<name>.+?) ?: ?(?P<count>\d+)",
    r"(?P<name>.+?)(?: [x*\u00d7] ?|(?<=\d)[x*\u00d7]|(?<=\d[a-z])[x*\u00d7])(?P<count>\d{1,2})",
)


def parse(text: str) -> tuple[tuple[str, ...], int | None]:
    """Return the names in a --gpu, none for any, and the count that they come with, if any."""
    names, counts = [], set[int | None]()
    for part in filter(None, map(str.strip, text.split(","))):
        counted = next(filter(None, (re.fullmatch(p, part, re.I) for p in _COUNTED)), None)
        names.append(counted["name"] if counted else part)
        counts.add(int(counted["count"]) if counted else None)
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9 ._()-]*\+?", names[-1]):
            raise UsageError(
                f"--gpu cannot read {part!r}; list the GPUs that you want, such as a100,h100"
            )
    if not names:
        raise UsageError("--gpu takes a name such as 4090, or any")
    if len(counts) > 1 or 0 in counts:
        raise UsageError(f"--gpu {text}: give every GPU the same count, of 1 or more")
    return () if "any" in map(str.lower, names) else tuple(names), counts.pop()


def check(name: str) -> None:
    """Raise UsageError unless a name means one model, and each of its words plays a part."""
    if oldest_arch(name):
        return
    as_providers_write = (
        own for registration in providers.registered() for own in registration.gpu_names()
    )
    if _words(name) in map(_words, as_providers_write):
        return
    model = gpus.resolve(name)
    for word in sorted(_other_words(name, model)):
        if not (_FORM.fullmatch(word) or _DETAIL.fullmatch(word)):
            raise gpus.UnknownGpuError(
                f"cannot place {word!r} in the GPU name {name!r}; list several GPUs with commas"
            )


def oldest_arch(name: str) -> str | None:
    """Return the architecture from which a name such as `sm_80+` or `ampere+` takes all GPUs."""
    if not name.endswith("+"):
        return None
    stem = name[:-1].strip()
    of_generation = [m.arch for m in gpus.models() if m.generation.lower() == stem.lower()]
    archs = of_generation or targets.parse_list(stem) or ()
    if not archs or not all(arch.startswith("sm_") for arch in archs):
        raise UsageError(
            f"--gpu {name}: + goes after an NVIDIA architecture or generation, "
            "as in sm_80+ or ampere+"
        )
    return min(archs, key=targets.capability)


def is_named(offer: Offer, name: str) -> bool:
    """Whether a name that the user gave takes in an offer.

    `h100` takes every H100 and `h100 pcie` one of them, but `4080` is not the 4080 SUPER.
    """
    if floor := oldest_arch(name):
        return targets.capability(offer.arch or "") >= targets.capability(floor)
    asked, offered = _words(name), _words(f"{offer.gpu} {offer.nickname}")
    if asked in (_words(offer.gpu), _words(offer.nickname)):
        return True
    try:
        model = gpus.resolve(name)
    except UsageError:
        return False
    if offer.arch not in (model.arch, None):
        return False
    if model.name == model.arch:
        return offer.arch == model.arch
    if asked <= offered | {f"{offer.vram_gb:g}gb"}:
        return not (offered - asked) & _OTHER_MODEL
    is_plain = not any(map(_FORM.fullmatch, asked)) and not _other_words(name, model)
    return is_plain and "mig" not in offered and gpus.identify(offer.gpu) == model


def _other_words(name: str, model: gpus.Model) -> set[str]:
    """Return the words of a name that no spelling of its model has."""
    known = " ".join([*gpus.spellings_of(model), model.generation])
    return set() if model.name == model.arch else _words(name) - _words(known)


def _words(name: str) -> set[str]:
    joined = re.sub(r"(?i)\b(\d{2,3}) ?g(?:i?b)?\b|(?<=\d) gb", r"\1gb", name)
    joined = re.sub(r"(?i)\bpci[- ]e(xpress)?\b", "pcie", joined)
    return {re.sub(r"sxm\d", "sxm", word) for word in gpus.words(joined)} - _SAYS_NOTHING
