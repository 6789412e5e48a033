"""Tokens and logins that the job needs, and that stay at home."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping

from podguard_entrypoint.gate.probes.sources import Chance

from ...model import secrets
from ...providers import keys
from .. import variables
from ..assembly import Job
from ..requirements.steps import Problem

_READ = re.compile(r"""(?P<how>environ\[|environ\.get\(|getenv\()\s*["'](?P<name>\w+)["']""")
_LOGINS = (
    (r"\bwandb\.(init|login)\(|WandbLogger\(|report_to\W{1,4}wandb", "WANDB_API_KEY", "WANDB_MODE"),
    (r"\.push_to_hub\(|push_to_hub\s*=\s*True|--push.to.hub", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"),
)


def left_at_home(job: Job, pod_env: Mapping[str, str]) -> Iterator[Problem]:
    said: set[str] = set()
    whole = "\n".join(job.code.source.texts.values())
    for place, line, chance in job.lines(Chance.LIKELY):
        for name in set(_needed_by(line, pod_env)) - said:
            is_set = re.search(
                rf"""["']{name}["'](\]\s*=[^=]| (not )?in )|setdefault\(["']{name}""", whole
            )
            at_home = variables.at_home(name)
            if not (pod_env.get(name) or is_set or keys.is_among([at_home or ""])):
                said.add(name)
                yield Problem(
                    f"{place} {'needs' if chance is Chance.SURE else 'may need'} {name}, which "
                    f"the pod does not get. Pass --env {name}{'' if at_home else '=VALUE'}."
                )


def _needed_by(line: str, pod_env: Mapping[str, str]) -> Iterator[str]:
    for read in _READ.finditer(line):
        is_required = read["how"] == "environ["
        if secrets.looks_secret(read["name"]) and (is_required or os.getenv(read["name"])):
            yield read["name"]
    for pattern, name, instead in _LOGINS:
        may_do_without = re.search(r"offline|disabled|anonymous|(mode|key|token)\s*=| if ", line)
        if re.search(pattern, line) and not (may_do_without or pod_env.get(instead)):
            yield name
