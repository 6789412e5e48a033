"""RunPod, through its REST API v2."""

from .api import RunPodApi
from .provider import RunPod

__all__ = ["RunPod", "RunPodApi"]
