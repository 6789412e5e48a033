"""Points tools to their caches, and keeps those of --cache on a network volume between pods."""

from __future__ import annotations

import contextlib
import os
from typing import Iterator

from ..files.local import link_or_copy, remove_path, walk
from ..files.tree import is_within
from ..gate.probes.files import entries, hugging_face_home
from ..gate.tables import load
from ..protocol.messages import PROJECT
from ..protocol.wire import checksum
from .guest import own_folder
from .places import Places, below
from .state import AgentState

_LOGIN = "login-of-the-hub"


def point_tools(env: dict[str, str], state: AgentState) -> None:
    """Give the tools places of their own, so that all else under ~/.cache is the job's.

    What the image or setup has put there stays in use.
    """
    usual = os.path.expanduser("~/.cache")
    if not entries(os.path.join(env.get("HF_HOME") or f"{usual}/huggingface", "hub")):
        env["HF_HOME"] = os.path.join(state.volume, "huggingface")
    if not os.path.exists(os.path.join(hugging_face_home(env), "token")):
        env.setdefault("HF_TOKEN_PATH", os.path.join(own_folder(), _LOGIN, "token"))
    # A volume is often on the network, and uv can link from its cache only on the same disk.
    for name in ("UV_CACHE_DIR", "PIP_CACHE_DIR"):
        if is_within(os.path.realpath(env.get(name, "/")), state.volume):
            del env[name]
    env.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{usual}/torch/inductor")
    if "XDG_CACHE_HOME" not in env:
        env["XDG_CACHE_HOME"] = own = os.path.join(own_folder(), "cache")
        os.makedirs(own, exist_ok=True)
        paths = load("files")["caches_in_the_home_folder"]
        known = [path.partition("/")[2] for path in paths if path.startswith(".cache/")]
        for name in {*known, *(entry.name for entry in entries(usual))}:
            with contextlib.suppress(OSError):
                os.makedirs(f"{usual}/{name}", exist_ok=True)
                os.symlink(f"{usual}/{name}", f"{own}/{name}")


def named_by(env: dict[str, str]) -> list[str]:
    return [env[name] for name in load("files")["variables_that_name_a_cache"] if env.get(name)]


def forget_the_hubs_login(since: float) -> None:
    """Remove a login from after that moment. It is kept off the cache, which may be shared."""
    for entry in entries(os.path.join(own_folder(), _LOGIN)):
        if entry.stat().st_ctime > since:
            remove_path(entry.path)


def bring(state: AgentState) -> None:
    """Give each declared cache the files that an earlier pod has left on the volume."""
    for path, kept in _on_the_volume(state):
        for entry in walk(kept):
            _add(entry.path, os.path.join(path, entry.name).rstrip("/"))


def put_away(state: AgentState) -> None:
    """Make the volume's copy of each declared cache equal to it. Two jobs may do so at once."""
    project = state.tree(PROJECT).names()
    for path, kept in _on_the_volume(state):
        new = f"{kept}.{os.urandom(4).hex()}"
        with contextlib.suppress(OSError):  # a cache can be made again
            for entry in walk(path):
                if below(entry.path, state.job_folder) not in project:
                    _add(entry.path, os.path.join(new, entry.name).rstrip("/"))
            if os.path.lexists(new):
                remove_path(kept)
                os.rename(new, kept)
        remove_path(new)


def _on_the_volume(state: AgentState) -> Iterator[tuple[str, str]]:
    """Yield each declared cache that would go with its run or pod, and its place between them."""
    settings, places = state.settings, Places(state)
    if not (settings and settings.lasting_volume):
        return
    for given, path in zip(settings.cache, places.declared):
        if places.root_of(path).name != "volume":
            name = checksum(ascii((settings.project, given)).encode())[:16]
            yield path, os.path.join(os.path.dirname(state.run_folder), "caches", name)


def _add(source: str, target: str) -> None:
    if not os.path.lexists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        if os.path.islink(source):
            os.symlink(os.readlink(source), target)
        elif os.path.isdir(source):
            os.mkdir(target)
        else:
            link_or_copy(source, target)
