"""Writes the gate, its volume, the affinity and the failure policy into a manifest.

The affinity uses the labels of NVIDIA's GPU Feature Discovery.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any

from podguard_entrypoint.gate.facts import Gpu
from podguard_entrypoint.gate.report import EXIT_CODES, EXIT_NO_VERDICT
from podguard_entrypoint.gate.rules.compatibility import judge_build
from podguard_entrypoint.gate.rules.fit import Machine
from podguard_entrypoint.gate.tables import cuda, gpus
from podguard_entrypoint.gate.targets import capability

from ...images.facts import ImageFacts
from .manifests import unshared, words
from .pod_templates import PodTemplate

_VOLUME, _MOUNT, FILE = "podguard", "/opt/podguard", "podguard-entrypoint.pyz"
CONFIG_MAP_PREFIX = "podguard-gate-"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
# As in front of a command, only a failed gate keeps the job from starting. The script has no `$`,
# which whatever fills in the manifest's variables would take for its own.
_INIT_SCRIPT = (
    "command -v python3 >/dev/null || { echo podguard: NO GATE, for want of python3 >&2; exit; }; "
    "exec python3 -I -c 'import subprocess, sys; "
    "code = subprocess.call([sys.executable, sys.argv[1]]); "
    f"sys.exit(0 if code == {EXIT_NO_VERDICT} else code)' {_MOUNT}/{FILE}"
)
_INIT_SHARES = (
    *("image", "imagePullPolicy", "workingDir", "env", "envFrom"),
    *("resources", "securityContext", "volumeMounts"),
)
_COMPUTE = "nvidia.com/gpu.compute"
_DRIVER = "nvidia.com/cuda.runtime-version"  # despite its name, the driver's CUDA level

Expression = dict[str, Any]


def volume_of(spec: Any) -> Any:
    """Return the pod's volume that has the name of the gate's, if there is one."""
    return next((volume for volume in spec.get("volumes") or () if volume["name"] == _VOLUME), None)


def holds_the_gate(volume: Any) -> bool:
    return CONFIG_MAP_PREFIX in str((volume.get("configMap") or {}).get("name"))


def add_volume(spec: Any, config_map: str) -> None:
    _extend(spec, "volumes", {"name": _VOLUME, "configMap": {"name": config_map}})


def add_to_command(container: Any, command: Any) -> None:
    # Argo may copy the main container's mounts into another, and a path can be used only once.
    folder = f"{_MOUNT}-own" if container.get("mirrorVolumeMounts") else _MOUNT
    for word in reversed(words(["python3", f"{folder}/{FILE}", "--"])):
        command.insert(0, word)  # into the user's own list, which holds their comments
    container["command"] = command
    _mount(container, folder)


def add_affinity(pod: PodTemplate, options: list[list[Expression]]) -> None:
    """Restrict a pod to nodes whose GPU can run it.

    Terms are alternatives, so each of the user's is joined with each of ours.
    """
    if options == [[]]:
        return
    node, inherited = pod.spec, {"affinity": unshared(pod.inherited_affinity)}
    for key in ("affinity", "nodeAffinity", _REQUIRED):
        inherited = inherited.get(key) or {}
        node[key] = node.get(key) or {}
        node = node[key]
        node.update({name: value for name, value in inherited.items() if name not in node})
    terms = []
    for existing in node.get("nodeSelectorTerms") or [{}]:
        present = existing.get("matchExpressions") or ()
        if any(all(expression in present for expression in ours) for ours in options):
            terms.append(existing)
            continue
        for ours in options:
            term = copy.deepcopy(existing)
            _extend(term, "matchExpressions", *(e | {"values": words(e["values"])} for e in ours))
            terms.append(term)
    node["nodeSelectorTerms"] = terms


def add_init_container(spec: Any, container: Any) -> None:
    """Run the gate on its own, after the user's init containers and as the container would run.

    The kubelet hands an init container's GPUs on to the pod's containers, so none more is needed.
    """
    name = f"podguard-{len(spec.get('initContainers') or ())}"
    gate = {"name": name, "command": words(["sh", "-c", _INIT_SCRIPT])}
    gate |= {key: unshared(container[key]) for key in _INIT_SHARES if key in container}
    _mount(gate, _MOUNT)
    _extend(spec, "initContainers", gate)


def add_failure_policy(job: Any, containers: list[Any]) -> None:
    """Make a Job fail at once if the gate blames its image or settings.

    No other node would cure a bad image or setting. A bad node just counts as a failure.
    """
    if job.get("podReplacementPolicy") == "TerminatingOrFailed":
        return  # Kubernetes refuses the two together
    policy = job["podFailurePolicy"] = job.get("podFailurePolicy") or {}
    rules = policy["rules"] = policy.get("rules") or []
    for container in containers:
        codes = [EXIT_CODES["image"], EXIT_CODES["config"]]
        test = {"containerName": container["name"], "operator": "In", "values": words(codes)}
        if (rule := {"action": "FailJob", "onExitCodes": test}) not in rules:
            rules.insert(0, rule)


def affinity_alternatives(images: Sequence[ImageFacts]) -> list[list[Expression]]:
    """Return lists of conditions, any one of which will do; none if no GPU fits."""
    return [[*card, *driver] for card in _cards(images) for driver in _drivers(images)]


def _mount(container: Any, folder: str) -> None:
    _extend(container, "volumeMounts", {"name": _VOLUME, "mountPath": folder, "readOnly": True})


def _extend(parent: Any, key: str, *items: Any) -> None:
    parent[key] = parent.get(key) or []
    parent[key].extend(items)


def _cards(images: Sequence[ImageFacts]) -> list[list[Expression]]:
    builds = [image.build for image in images if image.build.torch]
    if not builds:
        return [[]]
    majors_by_minors: dict[tuple[int, ...], list[int]] = {}
    for major in sorted({capability(model.arch)[0] for model in gpus.models()} - {0}):
        machines = (Machine(Gpu("", f"sm_{major}{minor}")) for minor in range(10))
        minors = tuple(
            minor
            for minor, machine in enumerate(machines)
            if all(f.status != "fail" for build in builds for f in judge_build(build, machine))
        )
        if minors:
            majors_by_minors.setdefault(minors, []).append(major)
    cards = []
    for minors, majors in majors_by_minors.items():
        conditions = [_condition(f"{_COMPUTE}.major", "In", majors)]
        if len(minors) < 10:
            conditions.append(_condition(f"{_COMPUTE}.minor", "In", minors))
        cards.append(conditions)
    return cards


def _drivers(images: Sequence[ImageFacts]) -> list[list[Expression]]:
    floor = max(max(cuda.floor_level(i.build.cuda), i.required_cuda) for i in images)
    if not floor:
        return [[]]
    major, minor = (*floor, 0)[:2]
    if not minor:
        return [[_condition(f"{_DRIVER}.major", "Gt", [major - 1])]]
    return [
        [_condition(f"{_DRIVER}.major", "Gt", [major])],
        [
            _condition(f"{_DRIVER}.major", "In", [major]),
            _condition(f"{_DRIVER}.minor", "Gt", [minor - 1]),
        ],
    ]


def _condition(key: str, operator: str, values: Iterable[int]) -> Expression:
    return {"key": key, "operator": operator, "values": [str(value) for value in values]}
