"""Today's records, with each value under the key that release af05d1d had for it."""

from podguard.system import documents
from podguard_entrypoint.protocol import wire

_LIMITS = ("budget", "boot_timeout", "linger", "keep_on_failure", "max_attempts", "wait")
_LIMITS += ("on_demand_after", "idle_timeout", "keep")


def in_version_4(work):
    """Return a run, with its leases inside, or a batch."""
    document = documents.to_document(work)
    spec, request = document.pop("plan"), documents.to_document(work.request)
    del spec["request"], document["release"]
    spec["wish"] = spec.pop("gpu_filter")
    spec["software"]["build_json"] = spec["software"].pop("build")
    spec["limits"] = {name: request[name] for name in _LIMITS} | {"timeout": spec.pop("timeout")}
    spec["results"] |= {name: request[name] for name in ("restartable", "notify")}
    until = spec.pop("retried_until")
    spec["results"] |= {"retry_follows": until is not None, "retry_if_ended_by": until}
    spec |= {"name": request["name"], "schedule": request["schedule"]}
    for old, attempt in zip(
        document.get("attempts", ()), getattr(work, "attempts", ()), strict=True
    ):
        old["lease"] |= {"starts_left": old.pop("starts_left"), "meter": _meter(attempt)}
        since = old.pop("open_since")
        old["keep_until"] = since and since + request["keep_on_failure"]
        for name in (name for name in ("first_gate", "gate") if old[name]):
            old[name] = _gate_in_version_4(getattr(attempt, name))
    return document | {"spec": spec}


def _meter(attempt):
    lease = attempt.lease
    return {
        "price": lease.price,
        "running_since": lease.bill[-1].since if lease.is_billing else None,
        "earlier_seconds": attempt.billed_seconds(0),
        "stopped_at": max((charge.until or 0 for charge in lease.bill), default=0),
    }


def _gate_in_version_4(report):
    document, survey = report.to_json(), report.survey
    for old, gpu in zip(document["gpus"], survey.gpus, strict=True):
        old |= {"_mig": gpu.mig, "_health": wire.encode(gpu.health)}
    private = {"_build": wire.encode(survey.build), "_ram_bytes": survey.ram, "_cpus": survey.cpus}
    return document | private
