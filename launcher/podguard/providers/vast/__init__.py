"""Vast.ai, a market of single machines that also sells them by bid."""

from .api import VastApi
from .provider import Vast

__all__ = ["Vast", "VastApi"]
