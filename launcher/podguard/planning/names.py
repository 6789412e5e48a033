"""Whether an offer is a GPU that the user named."""

from __future__ import annotations

import re

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.tables import gpus

from ..providers.base import Offer

_OTHER_MODEL = {"ti", "super", "d", "laptop", "mig", "sff", "xt", "xtx"}
_FORM = re.compile(r"pcie|sxm|nvl|\d+gb|server|workstation|max")


def is_named(offer: Offer, name: str) -> bool:
    """`h100` takes every H100 and `h100 pcie` one of them, but `4080` is not the 4080 SUPER."""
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
    is_plain = not any(_FORM.fullmatch(word) for word in asked) and "mig" not in offered
    return is_plain and gpus.identify(offer.gpu) == model


def _words(name: str) -> set[str]:
    joined = re.sub(r"(?i)(\d) gb", r"\1gb", name)
    return {re.sub(r"sxm\d", "sxm", word) for word in gpus.words(joined)}
