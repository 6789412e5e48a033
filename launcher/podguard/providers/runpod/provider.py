"""What RunPod's answers mean for a run."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from datetime import datetime
from typing import Any
from urllib.parse import quote

from podguard_entrypoint import own_pod, versions
from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.gate.tables import gpus
from podguard_entrypoint.protocol.wire import PORT

from ...model.offer import Offer, Terms
from ...system.trace import passing_over
from .. import errors
from ..api import Answer
from ..provider import Hints, Pod, PodRequest, PodState, Provider
from ..rate_limit import Priority
from .api import RunPodApi

_NO_CAPACITY = r"no (longer any )?instances (currently )?available|does not have the resources"
_SMALLEST_VOLUME_GB = 10
_MAX_PAGES = 1000
_DISK_PRICE = 0.10 / 720  # for a GB and an hour, while the pod runs


class RunPod(Provider):
    title = "RunPod"
    advice_for_a_full_host = (
        "The pod's host has no GPU free. RunPod's console, unlike its API, can start the pod "
        "without one; podguard then fetches the results, now or on `podguard attach`."
    )

    def __init__(self, api: RunPodApi, proxy: str) -> None:
        self._api = api
        self._proxy = proxy
        self.key_id = api.key_id

    def accept(self, terms: Terms) -> Terms:
        if terms.spot:
            raise UsageError(
                "RunPod no longer sells spot pods; use --provider vast (in the simulator, a "
                "Vast.ai scenario), or drop --spot to pay RunPod's on-demand price"
            )
        terms = replace(terms, regions=tuple(region.upper() for region in terms.regions))
        if terms.volume is None:
            return terms
        if terms.cloud != "secure":
            raise UsageError("network volumes exist in RunPod's Secure Cloud only")
        answer = self._api.call("GET", f"/v2/network-volumes/{quote(terms.volume, safe='')}")
        if answer.status == 404:
            raise UsageError(f"RunPod has no network volume with the id {terms.volume!r}")
        region = _expect(answer, "dataCenter", str)
        if terms.regions and region not in terms.regions:
            raise UsageError(f"volume {terms.volume} is in {region}, which --region rules out")
        return replace(terms, regions=(region,))

    def offers(self, terms: Terms, hints: Hints) -> list[Offer]:
        query = {"include": "AVAILABILITY", "product": "POD", "cloud": terms.cloud.upper()}
        answer = self._api.call("GET", "/v2/catalog/gpus", query=query | {"count": terms.gpu_count})
        rows = _expect(answer, "gpus", list)
        return [offer for row in rows if (offer := _offer(row, terms))]

    def create(self, request: PodRequest) -> Pod:
        answer = self._api.create("POST", "/v2/pods", _create_body(request))
        if 200 <= answer.status < 300:
            if "id" not in answer.body:
                raise errors.UnclearCreateError("RunPod's answer named no pod")
            return self._pod(answer.body)
        if answer.status == 400 and re.search(_NO_CAPACITY, answer.detail, re.I):
            raise errors.NoCapacityError(f"RunPod has no {request.offer.gpu} left")
        is_in_prose = answer.status == 422 and not answer.body.get("errors")
        if is_in_prose and _names_the_image(answer.detail, request.image):
            raise errors.BadImageError(f"RunPod cannot use the image: {answer.detail}")
        is_forbidden = answer.status == 403 and "scope" not in answer.detail.lower()
        if answer.status == 400 or is_in_prose or (is_forbidden and answer.body):
            message = f"RunPod did not rent out the {request.offer.gpu}: {answer}"
            raise errors.DeclinedError(message, may_be_the_key=is_forbidden)
        _raise_if_refused(answer)
        raise errors.BadRequestError(f"RunPod rejected the request: {answer}")

    def get(self, pod: str, *, urgent: bool = False) -> Pod | None:
        priority = Priority.URGENT if urgent else Priority.POLL
        answer = self._api.call("GET", f"/v2/pods/{pod}", priority=priority)
        if _is_absent(answer) or answer.body.get("status") == "TERMINATED":
            return None
        _expect(answer, "id", str)
        return self._pod(answer.body)

    def pods(self, *, as_a_poll: bool = False) -> list[Pod]:
        rows: list[dict[str, Any]] = []
        query: dict[str, str] = {}
        priority = Priority.POLL if as_a_poll else Priority.NORMAL
        for _ in range(_MAX_PAGES):
            answer = self._api.call("GET", "/v2/pods", query=query, priority=priority)
            rows += _expect(answer, "pods", list)
            page = answer.body.get("pagination") or {}
            if not (page.get("hasNextPage") and page.get("nextCursor")):
                return [self._pod(row) for row in rows if row.get("status") != "TERMINATED"]
            query = {"cursor": page["nextCursor"]}
        raise errors.OutageError("RunPod's list of pods does not end")

    def logs(self, pod: str) -> str:
        return "\n".join(self._api.log_lines(pod))

    def stop(self, pod: str) -> None:
        self._act(pod, "stop", Priority.URGENT)

    def start(self, pod: str) -> None:
        self._act(pod, "start", Priority.NORMAL)

    def delete(self, pod: str) -> bool:
        answer = self._api.call("DELETE", f"/v2/pods/{pod}", priority=Priority.URGENT)
        _raise_if_refused(answer)
        if answer.status >= 300 and not _is_absent(answer):
            raise errors.NotNowError(f"RunPod did not delete the pod: {answer}")
        return answer.status < 300

    def balance(self) -> float | None:
        with passing_over(errors.ProviderError, KeyError, TypeError, ValueError):
            body = self._api.call("GET", "/v2/billing/balance", priority=Priority.POLL).body
            return None if body.get("billingMode") == "POSTPAID" else float(body["balanceAmount"])
        return None

    def self_termination(self) -> own_pod.SelfTermination:
        return own_pod.on_runpod(self._api.url, "${RUNPOD_POD_ID}")

    def pod_env(self) -> dict[str, str]:
        return {"RUNPOD_API_BASE_URL": self._api.url}

    def _act(self, pod: str, action: str, priority: Priority) -> None:
        path = f"/v2/pods/{pod}/action"
        answer = self._api.call("POST", path, {"action": action}, priority=priority)
        _raise_if_refused(answer)
        if answer.status >= 300:
            raise errors.NotNowError(f"RunPod did not {action} the pod: {answer}")

    def _pod(self, row: dict[str, Any]) -> Pod:
        # RUNNING is reported during the image pull too; only an uptime shows a container.
        is_up = ((row.get("runtime") or {}).get("uptime") or 0) > 0
        otherwise = PodState.RUNNING if is_up else PodState.STARTING
        states = {"EXITED": PodState.STOPPED, "ERROR": PodState.FAILED}
        return Pod(
            id=row["id"],
            name=row.get("name") or "",
            state=states.get(row.get("status", ""), otherwise),
            price=row.get("cost") or None,
            region=row.get("dataCenterId"),
            cuda=versions.parse(row.get("cudaVersion")),
            address=self._proxy.replace("{pod}", row["id"]).replace("{port}", str(PORT)),
            created=_moment(row.get("createdAt")),
        )


def _moment(stamp: object) -> float | None:
    with passing_over(ValueError):
        return datetime.fromisoformat(str(stamp)).timestamp()
    return None


def _offer(row: dict[str, Any], terms: Terms) -> Offer | None:
    price = (row.get("price") or {}).get(terms.cloud)
    most = (row.get("maxCount") or {}).get(terms.cloud)
    # A cloud that does not offer a type may still carry a placeholder price for it.
    if not row.get(terms.cloud) or not price or (most is not None and most < terms.gpu_count):
        return None
    stock = str(row.get("availability") or "unknown").lower()
    centres = row.get("dataCenters") or []
    regions = tuple(centre["id"] for centre in centres if centre.get("availability") != "NONE")
    if terms.regions:
        regions = tuple(region for region in terms.regions if region in regions or not centres)
        stock = stock if regions else "none"
    levels = (entry for entry in row.get("cudaVersions") or [] if entry.get("available"))
    model = gpus.identify(row["id"])
    return Offer(
        id=row["id"],
        gpu=row["id"],
        nickname=row.get("name") or "",
        arch=model.arch if model else None,
        vram_gb=row.get("memory") or 0,
        price=price * terms.gpu_count,
        stock=stock,
        regions=regions,
        cuda=max((versions.parse(entry["version"]) for entry in levels), default=()),
        disk_price=_DISK_PRICE * terms.disk_gb * (1 if terms.volume else 2),
    )


def _create_body(request: PodRequest) -> dict[str, Any]:
    terms = request.terms
    gpu: dict[str, Any] = {"id": request.offer.id, "count": terms.gpu_count}
    if request.min_cuda:
        gpu["minCudaVersion"] = versions.show(request.min_cuda)
    floors = {"minRamPerGpu": terms.min_ram_gb, "minVcpuCountPerGpu": terms.min_cpus}
    gpu |= {name: math.ceil(floor / terms.gpu_count) for name, floor in floors.items() if floor}
    mounts: dict[str, Any]
    if terms.volume:
        mounts = {"network": [{"volumeId": terms.volume, "path": terms.volume_path}]}
    else:
        size = max(terms.disk_gb, _SMALLEST_VOLUME_GB)
        mounts = {"persistent": {"size": size, "path": terms.volume_path}}
    required = {
        "name": request.name,
        "image": request.image,
        "gpu": gpu,
        "cloud": terms.cloud.upper(),
        "disk": terms.disk_gb,
        "mounts": mounts,
        "ports": [f"{PORT}/http"],
        "env": request.env | {"RUNPOD_POD_USER": "0"},  # the volume belongs to root
        "entrypoint": list(request.command[:1]),
        "cmd": list(request.command[1:]),
    }
    optional = {"dataCenterIds": list(terms.regions), "registry": terms.registry_auth}
    return required | {name: value for name, value in optional.items() if value}


def _names_the_image(detail: str, image: str) -> bool:
    return image in detail or bool(re.search(r"\bimage\b", detail, re.I))


def _is_absent(answer: Answer) -> bool:
    """Whether RunPod says that there is no such pod.

    A 404 from a gateway or a captive portal is not RunPod's word that a pod is gone.
    """
    return answer.status == 404 and bool(answer.body)


def _raise_if_refused(answer: Answer) -> None:
    if answer.status == 403 and not answer.body:  # RunPod's own refusals are JSON
        raise errors.RefusedError(
            f"Cloudflare or a proxy kept the request from RunPod ({answer}): the key is not at "
            "fault; try another network, or without a VPN or proxy"
        )
    advice = {
        401: "the key is wrong or has expired (new keys last 30 days); set a new RUNPOD_API_KEY",
        402: "the balance is too low; RunPod wants an hour's credit to create a pod",
        403: "the key needs the scopes catalog:read, pods:read and pods:write",
    }
    if answer.status in advice:
        raise errors.RefusedError(f"RunPod refused ({answer}): {advice[answer.status]}")


def _expect(answer: Answer, key: str, kind: type) -> Any:
    _raise_if_refused(answer)
    if answer.status != 200 or not isinstance(answer.body.get(key), kind):
        raise errors.OutageError(f"RunPod gave an answer that makes no sense: {answer}")
    return answer.body[key]
