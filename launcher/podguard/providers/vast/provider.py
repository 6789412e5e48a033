"""What Vast.ai's answers mean for a run."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from podguard_entrypoint import own_pod
from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.protocol.wire import PORT

from ...model.offer import Offer, Terms
from ...system.trace import passing_over
from .. import errors
from ..api import Answer
from ..provider import Hints, Pod, PodRequest, PodState, Provider
from ..rate_limit import Priority
from .api import VastApi
from .offers import names_for, offers_in, search_body

_SMALLEST_DISK_GB = 8
_MAX_PAGES = 1000
_RESTART = 10
_TOO_LONG = r"len\(args\) >|total length >"


class Vast(Provider):
    """Every path ends in a slash: without one, the service redirects and does nothing."""

    title = "Vast.ai"
    own_tags = ("@vastai-automatic-tag",)

    def __init__(self, api: VastApi) -> None:
        self._api = api
        self.key_id = api.key_id
        self._exited_since: dict[str, float] = {}

    def accept(self, terms: Terms) -> Terms:
        if terms.volume:
            raise UsageError(
                "Vast.ai has no network volumes; use --checkpoint-dir to keep progress"
            )
        if terms.registry_auth:
            raise UsageError(
                "Vast.ai stores no registry credentials, and podguard never uploads yours; "
                "use a public image"
            )
        self._page({})  # with two-factor login, searches work while deletes are refused
        return replace(terms, regions=tuple(region.upper() for region in terms.regions))

    def offers(self, terms: Terms, hints: Hints) -> list[Offer]:
        """Search the market.

        A search has few rows, so ask by name. The last resort is to ask without, in case our
        names are out of date.
        """
        names = names_for(hints)
        found = self._search(terms, hints, names)
        return self._search(terms, hints, []) if hints.is_loose and names and not found else found

    def create(self, request: PodRequest) -> Pod:
        body: dict[str, Any] = {
            "client_id": "me",
            "label": request.name,
            "image": request.image,
            "disk": max(request.terms.disk_gb, _SMALLEST_DISK_GB),
            "runtype": "args",
            "onstart": request.command[0],
            "args": list(request.command[1:]),
            "env": request.env | {f"-p {PORT}:{PORT}": "1"},
            "user": "root",
            "cancel_unavail": True,  # or a bid that cannot start leaves a disk that bills
        }
        if request.offer.bid is not None:
            body["price"] = request.offer.bid
        answer = self._api.create("PUT", f"/api/v0/asks/{request.offer.id}/", body)
        if answer.status == 200 and answer.body.get("new_contract"):
            return Pod(str(answer.body["new_contract"]), request.name, PodState.STARTING)
        if answer.status == 200:
            raise errors.UnclearCreateError(f"Vast.ai named no instance: {answer}")
        _raise_if_refused(answer)
        if answer.status in (404, 410) or re.search("no_such_ask|invalid_price", answer.detail):
            raise errors.NoCapacityError(f"the {request.offer.gpu} is no longer on offer")
        if re.search(_TOO_LONG, answer.detail):
            raise errors.BadRequestError(f"Vast.ai rejected the request: {answer}")
        raise errors.DeclinedError(f"Vast.ai did not rent out the {request.offer.gpu}: {answer}")

    def get(self, pod: str, *, urgent: bool = False) -> Pod | None:
        priority = Priority.URGENT if urgent else Priority.POLL
        path = f"/api/v0/instances/{pod}/"
        answer = self._api.call("GET", path, query={"owner": "me"}, priority=priority)
        if _is_absent(answer):
            return None
        row = _expect(answer, "instances")
        if not row:
            return None
        row = row[0] if isinstance(row, list) else row
        found = replace(_pod(row), state=PodState.DEAD) if self._is_dead(pod, row) else _pod(row)
        if found.state is PodState.RUNNING and not found.address:  # the list may have the ports
            return next((other for other in self.pods() if other.id == pod), found)
        return found

    def pods(self, *, as_a_poll: bool = False) -> list[Pod]:
        pods: list[Pod] = []
        query: dict[str, str] = {}
        for _ in range(_MAX_PAGES):
            answer = self._page(query, Priority.POLL if as_a_poll else Priority.NORMAL)
            pods += map(_pod, answer.body["instances"] or [])
            if not answer.body.get("next_token"):
                return pods
            query = {"after_token": answer.body["next_token"]}
        raise errors.OutageError("Vast.ai's list of instances does not end")

    def logs(self, pod: str) -> str:
        path = f"/api/v0/instances/request_logs/{pod}/"
        answer = self._api.call("PUT", path, {"tail": "200"}, priority=Priority.POLL)
        url = answer.body.get("result_url")
        return self._api.download_log(url) if url else ""

    def stop(self, pod: str) -> None:
        self._set_state(pod, "stopped", Priority.URGENT)

    def start(self, pod: str) -> None:
        self._set_state(pod, "running", Priority.NORMAL)

    def delete(self, pod: str) -> bool:
        answer = self._api.call("DELETE", f"/api/v0/instances/{pod}/", priority=Priority.URGENT)
        if _is_absent(answer):
            return False
        _raise_unless_done(answer, "destroy")
        return True

    def balance(self) -> float | None:
        with passing_over(errors.ProviderError, KeyError, TypeError, ValueError):
            answer = self._api.call("GET", "/api/v0/users/current/", priority=Priority.POLL)
            return float(answer.body["credit"])
        return None

    def self_termination(self) -> own_pod.SelfTermination:
        return own_pod.on_vast(self._api.url, "${CONTAINER_ID}")

    def pod_env(self) -> dict[str, str]:
        return {"VAST_URL": self._api.url}

    def _search(self, terms: Terms, hints: Hints, names: list[str]) -> list[Offer]:
        answer = self._api.call("POST", "/api/v0/bundles/", search_body(terms, hints, names))
        if answer.status == 404:
            raise errors.RefusedError(f"Vast.ai refused ({answer}): check VAST_API_KEY")
        return offers_in(_expect(answer, "offers"), terms, hints)

    def _is_dead(self, pod: str, row: dict[str, Any]) -> bool:
        """Whether a container has exited for good.

        A container that is being restarted looks the same, so it must stay so for a while.
        """
        if (row.get("actual_status"), row.get("intended_status")) != ("exited", "running"):
            self._exited_since.pop(pod, None)
            return False
        now = self._api.clock.awake()
        return now - self._exited_since.setdefault(pod, now) >= _RESTART * self._api.timeouts.retry

    def _page(self, query: dict[str, str], priority: Priority = Priority.NORMAL) -> Answer:
        query = {"limit": "25", **query}
        answer = self._api.call("GET", "/api/v1/instances/", query=query, priority=priority)
        _expect(answer, "instances")
        return answer

    def _set_state(self, pod: str, state: str, priority: Priority) -> None:
        path = f"/api/v0/instances/{pod}/"
        answer = self._api.call("PUT", path, {"state": state}, priority=priority)
        _raise_unless_done(answer, "stop" if state == "stopped" else "start")


def _pod(row: dict[str, Any]) -> Pod:
    actual = row.get("actual_status")
    if row.get("intended_status") == "stopped" and actual != "running":
        state = PodState.STOPPED
    elif actual in ("offline", "unknown"):
        state = PodState.FAILED
    else:
        state = PodState.RUNNING if actual == "running" else PodState.STARTING
    mapped = (row.get("ports") or {}).get(f"{PORT}/tcp") or [{}]
    host, port = (row.get("public_ipaddr") or "").strip(), mapped[0].get("HostPort")
    return Pod(
        id=str(row["id"]),
        name=row.get("label") or "",
        state=state,
        address=f"https://{host}:{port}" if host and port else None,
        message=row.get("status_msg") or "",
        price=row.get("dph_total") or None,
        created=row.get("start_date"),
    )


def _is_absent(answer: Answer) -> bool:
    return answer.status == 404 and bool(re.search("no_such_instance|not_found", answer.detail))


def _raise_if_refused(answer: Answer) -> None:
    if "Two Factor" in answer.detail:
        raise errors.RefusedError(
            "Vast.ai wants a two-factor login for this key; run `vastai tfa login` and set "
            "VAST_API_KEY to the key that it saves"
        )
    if answer.status in (401, 403):
        raise errors.RefusedError(f"Vast.ai refused ({answer}): check VAST_API_KEY and its scopes")
    if answer.status == 402 or re.search("spend_rate_limit|insufficient_credit", answer.detail):
        raise errors.RefusedError(f"Vast.ai refused ({answer}): check the account's credit")


def _raise_unless_done(answer: Answer, action: str) -> None:
    _raise_if_refused(answer)
    if answer.status != 200 or answer.body.get("success") is False:
        raise errors.NotNowError(f"Vast.ai did not {action} the instance: {answer}")


def _expect(answer: Answer, key: str) -> Any:
    """Return one key of a successful answer, or raise.

    An error must never read as an empty account, even when it comes with a 200.
    """
    _raise_if_refused(answer)
    failed = answer.body.get("success") is False or answer.body.get("error")
    if answer.status != 200 or failed or key not in answer.body:
        raise errors.OutageError(f"Vast.ai gave an answer that makes no sense: {answer}")
    return answer.body[key]
