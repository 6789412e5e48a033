"""The Hugging Face models that a job names, and whether it may download them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from podguard_entrypoint.gate.probes.download_rate import HUB
from podguard_entrypoint.gate.probes.sources import Chance

from ... import data
from ...system import cache, trace, transport
from ..assembly import Job
from ..commands import THE_COMMAND
from ..requirements.steps import Problem

_TOKENS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_CLIENTS = re.compile(r"transformers|diffusers|huggingface|vllm|sglang|unsloth|peft|trl|pyannote")
_ABOUT_A_MODEL = re.compile(r"(?i)pretrained|model|repo_id|LLM\(|pipeline\(|vllm serve")
_LOADS = re.compile(r"(pretrained|_download|LLM|pipeline)\(")
_NAME = re.compile(r"""(?<=["' =])[A-Za-z0-9][\w.-]+/[A-Za-z0-9][\w.-]+(?=["' ]|$)""")
_FILE = re.compile(r"\.(py|sh|json|ya?ml|txt|csv|pth?|bin|ckpt|safetensors)$")
_MOST_ASKED = 5


def is_offline(env: Mapping[str, str]) -> bool:
    values = (env.get(name, "") for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"))
    return any(value.lower() in ("1", "on", "yes", "true") for value in values)


def gated(job: Job, pod_env: Mapping[str, str]) -> Iterator[Problem]:
    if is_offline(pod_env):
        return
    token = next(filter(None, map(pod_env.get, _TOKENS)), "")
    hub = hub_from_home(pod_env)
    named = named_in(job, Chance.LIKELY)
    loaded = {
        name: place
        for name, (place, line) in named.items()
        if place == THE_COMMAND or _LOADS.search(line)
    }
    # Of several that the source only names, as in a table, the job may use any or none.
    places = {name: place for name, (place, _) in named.items()} if len(named) == 1 else loaded
    places = dict(list(places.items())[:_MOST_ASKED])
    ask = trace.carried(_is_withheld)
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda name: ask(hub, name, token), places))
    for (name, place), is_withheld in zip(places.items(), answers, strict=True):
        if is_withheld and token:
            yield Problem(f"{place}: the job's HF_TOKEN gives no access to the gated model {name}.")
        elif is_withheld:
            yield Problem(
                f"{place}: {name} is a gated model, and the pod gets no token. Pass --env HF_TOKEN."
            )


def hub_from_home(pod_env: Mapping[str, str]) -> str:
    return pod_env.get("HF_ENDPOINT") or os.environ.get("HF_ENDPOINT") or HUB


def named_in(job: Job, at_least: Chance) -> dict[str, tuple[str, str]]:
    """Return the names that look like models, each with its place and line."""
    uses_the_hub = _CLIENTS.search(" ".join([*job.needs.packages, *job.task.command]))
    places: dict[str, tuple[str, str]] = {}
    for place, line, _ in job.lines(at_least):
        for name in _NAME.findall(line):
            is_a_path = _FILE.search(name) or (job.selection.root / name.partition("/")[0]).exists()
            is_a_model = _is_known_as_gated(name) or (uses_the_hub and _ABOUT_A_MODEL.search(line))
            if is_a_model and not is_a_path:
                places.setdefault(name, (place, line))
    return places


def _is_known_as_gated(name: str) -> bool:
    return bool(re.match(data.load("packages")["gated_models"], name))


def _is_withheld(hub: str, name: str, token: str) -> bool:
    """Ask for a file, since the hub's API also answers a token that may download none."""
    url = f"{hub.rstrip('/')}/{name}/resolve/main/config.json"
    if not token and _is_known_as_gated(name):
        return True
    if cache.recall(f"{url} {token}"):
        return False
    try:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        reply = transport.request("HEAD", url, timeout=2, headers=headers)
    except transport.NoAnswerError as error:
        trace.note_error(error)
        return False
    if reply.headers.get("X-Error-Code") == "GatedRepo":
        return True
    if reply.status < 500 and reply.status != 429:
        cache.remember(f"{url} {token}", True)
    return False
