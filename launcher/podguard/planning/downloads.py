"""The places that a job will download from, whose rates its pod is to measure."""

from __future__ import annotations

import re
from collections.abc import Iterator

from podguard_entrypoint.gate.facts import DownloadSource
from podguard_entrypoint.gate.probes.download_rate import index_in
from podguard_entrypoint.gate.probes.sources import Chance

from ..job.assembly import Job
from ..job.checks import models
from ..job.resolution.solution import Resolution

_A_LARGE_WHEEL = "uv"
_MOST_PACKAGES = 8
_FROM_THE_HUB = re.compile(
    r"\b(load_dataset|from_pretrained|snapshot_download|hf_hub_download|SentenceTransformer)"
    r"""\(\s*(?:\w+\s*=\s*)?["'](\w[\w.-]*(?:/[\w.-]+)?)["']"""
)
_FETCHED_FILE = re.compile(
    r"""\b(?:wget|curl|aria2c)\b[^;&|\n]*?(https?://[^\s"'$`;&|?]+"""
    r"""\.(?:t?gz|tar|bz2|xz|zst|zip|7z|whl|pth?|ckpt|safetensors|gguf|bin|npz|h5|parquet))"""
    r"""(?=[\s"';&|)]|$)"""
)
_UPLOADS = re.compile(r"\s(-T|--upload-file|-X|-F|-d|--data\S*|--post\S*)\b")


def sources_of(
    job: Job, resolution: Resolution, *, may_swap_torch: bool
) -> Iterator[DownloadSource]:
    """Yield at most one package index, one repository on the hub, and one file."""
    env = job.task.env
    wanted = [
        name
        for name, package in resolution.packages.items()
        if package.is_from_an_index and not package.is_preinstalled
    ]
    asks_an_index = wanted or may_swap_torch or (resolution.gaps and _listed(job))
    if asks_an_index and not _has_no_index(job):
        own = next((step.index_url for step in job.steps if step.index_url), None)
        names = dict.fromkeys([_A_LARGE_WHEEL, *_listed(job), *wanted])
        yield DownloadSource("index", own or index_in(env) or "", list(names)[:_MOST_PACKAGES])
    if not models.is_offline(env) and (repository := next(_repositories(job), None)):
        yield repository
    for command in _FETCHED_FILE.finditer(f"{job.task.setup or ''}\n{' '.join(job.task.command)}"):
        if not _UPLOADS.search(command[0]):
            yield DownloadSource("file", command[1])
            return


def _listed(job: Job) -> list[str]:
    return [line.name for step in job.steps for line in step.requirements if line.name]


def _has_no_index(job: Job) -> bool:
    is_set = any(job.task.env.get(name, "0") != "0" for name in ("PIP_NO_INDEX", "UV_NO_INDEX"))
    return is_set or any("--no-index" in step.options for step in job.steps)


def _repositories(job: Job) -> Iterator[DownloadSource]:
    yield from (
        DownloadSource("model", names=[name]) for name in models.named_in(job, Chance.MAYBE)
    )
    for _, line, _ in job.lines(Chance.MAYBE):
        for function, name in _FROM_THE_HUB.findall(line):
            is_data = function == "load_dataset"
            is_local = (job.selection.root / name.partition("/")[0]).exists()
            if not is_local and (not is_data or "/" in name):  # "csv" names a reader
                yield DownloadSource("dataset" if is_data else "model", names=[name])
