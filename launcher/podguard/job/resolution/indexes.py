"""The package indexes that the pod will use, as far as they can be asked from home."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from podguard_entrypoint.gate.probes.download_rate import index_in
from podguard_entrypoint.pip_settings import settings_in

_FOLLOWED = re.compile(
    r"PIP_((EXTRA_)?INDEX_URL|FIND_LINKS|NO_INDEX|TRUSTED_HOST|PRE)"
    r"|UV_(DEFAULT_INDEX|(EXTRA_)?INDEX\w*|FIND_LINKS|NO_INDEX|INSECURE_HOST|PRERELEASE|RESOLUTION"
    r"|EXCLUDE_NEWER|TORCH_BACKEND|NO_DEV|NO_DEFAULT_GROUPS|NO_GROUP)"
    r"|GIT_CONFIG_(COUNT|KEY_\d+|VALUE_\d+)"
)
_NOT_FOLLOWED = ("PIP_CONFIG_FILE", "UV_CONFIG_FILE", "UV_OVERRIDE")


@dataclass(frozen=True)
class Indexes:
    variables: dict[str, str]
    match_the_pod: bool
    """Whether a package that they lack is sure to be lacking in the pod too."""

    @property
    def has_folders(self) -> bool:
        return any("://" not in link for link in _links(self.variables))


def indexes_for(pod: Mapping[str, str], home: Mapping[str, str]) -> Indexes:
    """Take the pod's variables. A mirror that is set at home stands in for PyPI."""
    variables = {name: value for name, value in pod.items() if _FOLLOWED.fullmatch(name) and value}
    if variables.get("UV_TORCH_BACKEND") == "auto":  # at home, that would go by our own GPU
        del variables["UV_TORCH_BACKEND"]
    mirror = index_in(home)
    uses_mirror = mirror is not None and not index_in(variables)
    if mirror and uses_mirror:
        variables["PIP_INDEX_URL"] = mirror
    links = _links(variables)
    at_home = [link for link in links if "://" in link or os.path.exists(link)]
    variables.pop("UV_FIND_LINKS", None)
    variables["PIP_FIND_LINKS"] = " ".join(at_home)
    has_files = any(pod.get(name, os.devnull) != os.devnull for name in _NOT_FOLLOWED)
    differ = uses_mirror or at_home != links or has_files
    return Indexes(variables, not differ)


def without_logins(text: str) -> str:
    return re.sub(r"(?<=://)[^/@\s]+@", "", text)


def _links(variables: Mapping[str, str]) -> list[str]:
    of_uv = filter(None, variables.get("UV_FIND_LINKS", "").split(","))
    return list(dict.fromkeys([*settings_in(variables).get("find-links", "").split(), *of_uv]))
