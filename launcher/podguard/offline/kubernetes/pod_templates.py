"""Finds the pods that an object describes, and what its kind lets us add to each."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

_TEMPLATE = ("spec", "template", "spec")
_POD_SPECS = {
    "Pod": ("spec",),
    "CronJob": ("spec", "jobTemplate", *_TEMPLATE),
    **dict.fromkeys(("Job", "Deployment", "StatefulSet", "DaemonSet", "ReplicaSet"), _TEMPLATE),
}
_KEEP_COMMANDS = (
    *("ReplicationController", "PodTemplate", "Rollout", "JobSet", "LeaderWorkerSet"),
    *("PyTorchJob", "TFJob", "JAXJob", "XGBoostJob", "PaddleJob"),
)
_FROM_RUNTIME = "its pods are made from a runtime, which may hold the image and the command"
_OVERRIDDEN = "each InferenceService may replace its image and command"
_SPARK = "Spark makes its own pods, from images that may have no Python"
_NO_POD = {
    "TrainJob": _FROM_RUNTIME,
    "InferenceService": _FROM_RUNTIME,
    "ServingRuntime": _OVERRIDDEN,
    "ClusterServingRuntime": _OVERRIDDEN,
    "SparkApplication": _SPARK,
    "ScheduledSparkApplication": _SPARK,
}
_KNATIVE = "Knative refuses one unless kubernetes.podspec-affinity is on; then write `affinity: {}`"
_ARGO_BODIES = ("container", "script", "containerSet")


@dataclass(frozen=True)
class PodTemplate:
    spec: Any
    """The mapping that takes the affinity and the volumes."""
    containers: list[Any]
    namespace: str | None = None
    is_plain: bool = False
    """Whether it goes to Kubernetes as written, so that no image can be a placeholder."""
    job: Any = None
    """The spec of its Job, if that takes a `podFailurePolicy`."""
    inherited_affinity: Any = None
    """What an affinity of its own would hide."""
    gate_in_init: bool = False
    """Whether the operator may rewrite a command, so that the gate needs its own container."""
    needs_command: bool = False
    """Whether a container without a command may run another than its image's."""
    why_no_gate: str = ""
    why_no_affinity: str = ""
    limit: str = ""
    """What the user must know of a gate that was added."""


def find(kind: str, item: Any, *, is_nested: bool = False) -> Iterator[PodTemplate]:
    """Yield an object's pods, with those of the objects that it wraps."""
    namespace = metadata(item).get("namespace")
    for pod in _by_kind(kind, item, is_nested):
        if kind.startswith("Cluster"):
            why = "it serves every namespace, and the gate's ConfigMap can be in only one"
            yield replace(pod, why_no_gate=why)
        else:
            yield replace(pod, namespace=pod.namespace or namespace)


def why_none(kind: str) -> str:
    """Say why a request for a GPU lies outside the pods that were found."""
    return _NO_POD.get(kind, "that is not in a pod template that podguard knows")


def metadata(item: Any) -> Any:
    return item["metadata"] if isinstance(item.get("metadata"), dict) else {}


def _by_kind(kind: str, item: Any, is_nested: bool) -> Iterator[PodTemplate]:
    group = str(item.get("apiVersion")).rpartition("/")[0]
    is_built_in = "." not in group
    path = _POD_SPECS.get(kind, ())
    # Add-ons reuse the names of kinds: some with the usual pod template, some without.
    if path and ((is_built_in and not is_nested) or _is_pod_spec(_get(item, *path))):
        pod = replace(_pod(_descend(item, path)), is_plain=not is_nested)
        is_job = is_built_in and kind in ("Job", "CronJob")
        yield replace(pod, job=_descend(item, path[:-2]) if is_job else None)
    elif group == "argoproj.io" and "Workflow" in kind:
        yield from _argo(_get(item, "spec", "workflowSpec") or item.get("spec") or {})
    elif kind == "InferenceService":
        yield from _kserve(item)
    elif kind not in _NO_POD:
        yield from _templates(item, lambda spec: _of_operator(kind, group, item, _pod(spec)))


def _of_operator(kind: str, group: str, item: Any, pod: PodTemplate) -> PodTemplate:
    if group == "serving.knative.dev":
        return _on_knative(pod)
    if kind.endswith("TrainingRuntime"):
        why = "a TrainJob may replace its image"
        limit = "has NO GATE for a TrainJob that sets its own command"
        return replace(pod, needs_command=True, why_no_affinity=why, limit=limit)
    if group == "batch.volcano.sh":
        return replace(pod, gate_in_init="ray" in (_get(item, "spec", "plugins") or ()))
    # KubeRay turns a command into a shell line that goes on after a failure. The MPI operator
    # starts sshd only where there is none, and hides the launcher's GPUs. Others are unknown.
    return replace(pod, gate_in_init=kind not in _KEEP_COMMANDS)


def _templates(node: Any, make: Callable[[Any], PodTemplate]) -> Iterator[PodTemplate]:
    """Yield each pod template below a node. Only `spec.containers` shows a pod's whole schema."""
    for child in _children(node):
        if not isinstance(_get(child, "spec"), dict):
            yield from _templates(child, make)
        elif "apiVersion" in child and "kind" in child:
            yield from find(str(child["kind"]), child, is_nested=True)
        elif _is_pod_spec(child["spec"]):
            yield make(child["spec"])
        else:
            yield from _templates(child, make)


def _argo(workflow: Any) -> Iterator[PodTemplate]:
    defaults = workflow.get("templateDefaults") or {}
    for template in _argo_templates(workflow.get("templates")):
        main = [template[key] for key in ("container", "script") if template.get(key)]
        lists = (_get(template, "containerSet", "containers"), template.get("sidecars"))
        patches = " ".join(str(each.get("podSpecPatch")) for each in (workflow, defaults, template))
        is_patched = re.search(r"\b(image|command)\b", patches)
        why = "a podSpecPatch may replace its image or command" if is_patched else ""
        # The defaults are merged into the template; the workflow's counts only if neither has one.
        inherited = defaults.get("affinity") or (
            None if template.get("affinity") else workflow.get("affinity")
        )
        yield PodTemplate(
            template,
            [*main, *(container for each in lists for container in each or ())],
            inherited_affinity=inherited,
            needs_command="script" in template or any(key in defaults for key in _ARGO_BODIES),
            why_no_gate=why,
            why_no_affinity=why,
        )


def _argo_templates(node: Any) -> Iterator[Any]:
    """Yield the templates that make a pod, with those written inline in steps and tasks."""
    for child in _children(node):
        if any(isinstance(_get(child, key), dict) for key in _ARGO_BODIES):
            yield child
        else:
            yield from _argo_templates(child)


def _kserve(item: Any) -> Iterator[PodTemplate]:
    mode = _get(item, "metadata", "annotations", "serving.kserve.org/deploymentMode")
    for part in _children(item.get("spec")):
        if _is_pod_spec(part) and "model" not in part:
            yield _pod(part) if mode in ("RawDeployment", "Standard") else _on_knative(_pod(part))


def _on_knative(pod: PodTemplate) -> PodTemplate:
    return replace(pod, why_no_affinity="" if "affinity" in pod.spec else _KNATIVE)


def _pod(spec: Any) -> PodTemplate:
    return PodTemplate(spec, list(spec["containers"]))


def _is_pod_spec(node: Any) -> bool:
    """Tell a pod's spec from the patterns that policies hold, which look much like one."""
    containers = _get(node, "containers")
    return isinstance(containers, list) and all(
        isinstance(container, dict) and isinstance(container.get("resources") or {}, dict)
        for container in containers
    )


def _children(node: Any) -> list[Any]:
    if isinstance(node, dict):
        return [value for key, value in node.items() if key != "status"]
    return node if isinstance(node, list) else []


def _descend(node: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        node = node[key]
    return node


def _get(node: Any, *path: str) -> Any:
    for key in path:
        node = node.get(key) if isinstance(node, dict) else None
    return node
