"""The conformance suite on RunPod and Vast.ai, and the traps of each."""

import base64
import json
import os
import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import jsonschema
import pytest

from podguard import providers
from podguard.model.offer import Terms
from podguard.pods import start_command
from podguard.providers import errors
from podguard.providers.provider import Hints
from podguard.providers.rate_limit import Priority, RateLimit
from podguard.providers.sim.scenario import Fault, GpuSpec, HostSpec, Volume
from podguard.system.clock import Clock, Timeouts
from tests.live.billing import charge_for
from tests.support import conformance, write
from tests.support.conformance import request_for
from tests.support.rentals import A40, RTX_4090

BOTH = pytest.mark.parametrize("name", ["runpod", "vast"])


def connect(name):
    return providers.connect(
        providers.named(name).locate(os.environ), Clock(), Timeouts().scaled(0.01)
    )


def creates(simulator):
    return [
        call
        for call in simulator.world.calls
        if (call.target == "/v2/pods" and call.body) or "asks" in call.target
    ]


@BOTH
@pytest.mark.parametrize("check", conformance.CHECKS)
def test_conformance(cloud, name, check):
    cloud(provider=name, page_size=2)
    check(connect(name), "example/job")


@BOTH
@pytest.mark.parametrize("kind", ["create-500", "create-timeout", "create-fails"])
def test_an_unclear_create_is_never_sent_again(cloud, name, kind):
    simulator = cloud(provider=name, faults=(Fault(kind),))
    provider = connect(name)
    with pytest.raises(errors.UnclearCreateError):
        provider.create(request_for(provider, "image"))
    assert len(creates(simulator)) == 1
    for pod in provider.pods():
        provider.delete(pod.id)


@BOTH
def test_safe_calls_and_rate_limited_creates_are_repeated(cloud, name):
    simulator = cloud(provider=name, faults=(Fault("outage", times=3), Fault("rate-limit", skip=4)))
    provider = connect(name)
    request = request_for(provider, "image")
    simulator.world.faults.append(Fault("rate-limit"))
    provider.delete(provider.create(request).id)
    assert (creates(simulator)[0].status, len(simulator.world.pods)) == (429, 1)


@pytest.mark.parametrize(
    ("status", "body", "error"),
    [
        (400, {"detail": "There are no longer any instances available"}, errors.NoCapacityError),
        (400, {"detail": "This machine does not have the resources"}, errors.NoCapacityError),
        (400, {"detail": "There are no instances currently available"}, errors.NoCapacityError),
        (400, {"detail": "mounts cannot be combined"}, errors.DeclinedError),
        (401, {"detail": "missing bearer token"}, errors.RefusedError),
        (402, {"detail": "anything"}, errors.RefusedError),
        (403, {"detail": "the key lacks the scope pods:write"}, errors.RefusedError),
        (403, {"detail": "access denied"}, errors.DeclinedError),
        (403, "error code: 1010", errors.RefusedError),
        (404, {"detail": "unknown template"}, errors.BadRequestError),
        (413, {"detail": "too large"}, errors.BadRequestError),
        (422, {"detail": "invalid", "errors": ["name"]}, errors.BadRequestError),
        (422, {"detail": "image not found"}, errors.BadImageError),
        (422, {"detail": "no manifest for example/job:1"}, errors.BadImageError),
        (422, {"detail": "Unknown GPU type: NVIDIA A40"}, errors.DeclinedError),
        (429, {"detail": "minute"}, errors.RateLimitedError),
        (502, "<html>", errors.UnclearCreateError),
        (201, "not JSON", errors.UnclearCreateError),
    ],
)
def test_every_answer_to_a_runpod_create(cloud, serve, monkeypatch, status, body, error):
    cloud()
    request = request_for(connect("runpod"), "example/job:1")
    data = (json.dumps(body) if isinstance(body, dict) else body).encode()
    monkeypatch.setenv("RUNPOD_API_BASE_URL", serve(lambda _: (status, {}, data)))
    with pytest.raises(errors.ProviderError) as raised:
        connect("runpod").create(request)
    assert type(raised.value) is error


def test_a_403_that_is_not_runpods_own_is_not_put_down_to_the_key(cloud):
    cloud(faults=(Fault("cloudflare"),))
    with pytest.raises(errors.RefusedError, match="Cloudflare") as raised:
        connect("runpod").offers(Terms(), Hints())
    assert "scope" not in str(raised.value)


@pytest.mark.parametrize(("most", "archs"), [(8, ["gfx950"]), (None, ["gfx950"]), (0, [])])
def test_runpods_mi350_is_on_offer_unless_its_max_count_is_0(serve, monkeypatch, most, archs):
    row = {"id": "AMD Instinct MI350 OAM", "secure": True, "price": {"secure": 0.5}}
    data = json.dumps({"gpus": [row | {"maxCount": {"secure": most}}]}).encode()
    monkeypatch.setenv("RUNPOD_API_BASE_URL", serve(lambda _: (200, {}, data)))
    monkeypatch.setenv("RUNPOD_API_KEY", "the-key")
    assert [offer.arch for offer in connect("runpod").offers(Terms(), Hints())] == archs


@BOTH
def test_a_strangers_404_is_not_the_word_that_a_pod_is_gone_and_no_error_shows_the_key(
    serve, monkeypatch, name
):
    url = serve(
        lambda request: (404, {}, f"<html>{request.headers['Authorization']}</html>".encode())
    )
    for variable in ("RUNPOD_API_BASE_URL", "VAST_URL"):
        monkeypatch.setenv(variable, url)
    monkeypatch.setenv(f"{name.upper()}_API_KEY", "the-secret-key")
    with pytest.raises(errors.OutageError) as raised:
        connect(name).get("1")
    assert "the-secret-key" not in str(raised.value)


@pytest.mark.parametrize(
    ("kind", "error"),
    [
        ("two-factor", errors.RefusedError),
        ("deprecated", errors.OutageError),
        ("search-quota", errors.RefusedError),
    ],
)
def test_vasts_traps_are_found_before_renting(cloud, kind, error):
    simulator = cloud(provider="vast", faults=(Fault(kind, times=99),))
    provider = connect("vast")
    with pytest.raises(error):
        provider.offers(provider.accept(Terms()), Hints())
    assert len(simulator.world.calls) <= 2


def test_vast_is_searched_by_capability_and_driver_and_bids_stay_under_the_limit(cloud):
    hosts = (HostSpec(cuda="12.2"), HostSpec(cuda="12.8"))
    cloud(provider="vast", gpus=(GpuSpec(A40, 0.4, hosts=hosts), GpuSpec(RTX_4090, 0.3)))
    hints = Hints(archs=("sm_86",), min_cuda=(12, 4), max_price=0.22, download_gb=10)
    (offer,) = connect("vast").offers(Terms(spot=True), hints)
    assert (offer.arch, offer.cuda, offer.traffic_cost) == ("sm_86", (12, 8), pytest.approx(0.04))
    assert 0.2 <= offer.bid < offer.price <= 0.22


def test_the_start_command_is_short_enough():
    assert len(json.dumps(start_command.start_command())) < 4000


@pytest.mark.parametrize("pem", ["a\n", "ab\n", "abc\n"])
def test_the_start_command_and_its_variables_hold_nothing_that_a_provider_may_drop(pem):
    settings = start_command.LoaderSettings("/workspace/pod", Path("agent.pyz"), 60, False)
    variables = start_command.variables(settings, "secret", pem, None)
    *shell, loader = start_command.start_command()
    assert not [word for word in shell if "\n" in word or word.endswith("=")]
    assert not [word for word in (loader, *variables.values()) if re.search(r"\s|=$", word)]
    assert base64.b64decode(variables["PODGUARD_POD_TLS0"]).split() == [pem.strip().encode()]


@pytest.mark.parametrize(
    ("name", "path", "content"),
    [
        ("runpod", ".runpod/config.toml", 'apikey = "from-a-file"'),
        ("runpod", ".runpod/config.toml", '[default]\napi_key = "from-a-file"'),
        ("vast", ".config/vastai/vast_api_key", "from-a-file\n"),
        ("vast", ".vast_api_key", "from-a-file"),
    ],
)
def test_keys_are_found_where_the_providers_tools_keep_them(name, path, content):
    write({path: content}, Path.home())
    assert providers.named(name).key.require() == "from-a-file"


class JumpingClock(Clock):
    time = 1000.0

    def now(self):
        return self.time

    def sleep(self, seconds):
        self.time += seconds


def test_runs_share_the_rate_limit_and_deletes_come_first():
    clock = JumpingClock()
    limits = [RateLimit("account", clock, (10, 60)) for _ in range(7)]
    for limit in limits:
        limit.acquire(Priority.NORMAL)
    with pytest.raises(errors.OutageError):
        limits[0].acquire(Priority.POLL)
    for limit in limits[:3]:
        limit.acquire(Priority.URGENT)
    assert clock.time == 1000
    limits[0].acquire(Priority.URGENT)
    assert clock.time >= 1060


def test_requests_and_answers_follow_runpods_openapi_file(cloud):
    if not os.environ.get("TEST_RUNPOD_OPENAPI"):
        pytest.skip("needs RunPod's OpenAPI file in TEST_RUNPOD_OPENAPI")
    simulator = cloud(volumes=(Volume("vol"),), page_size=1, faults=(Fault("no-capacity"),))
    provider = connect("runpod")
    terms = provider.accept(Terms(volume="vol", registry_auth="login", min_ram_gb=7.5, min_cpus=2))
    request = replace(request_for(provider, "image"), terms=terms, min_cuda=(12, 8))
    with pytest.raises(errors.NoCapacityError):
        provider.create(request)
    pod = provider.create(request)
    provider.delete(pod.id)
    assert charge_for(provider, pod.id, since=0) is not None
    for check in conformance.CHECKS:
        check(provider, "image")

    spec = _with_newer_fields(json.loads(Path(os.environ["TEST_RUNPOD_OPENAPI"]).read_text()))
    operations = {_validate(spec, call) for call in simulator.world.calls}
    assert operations >= {
        "createPod",
        "getPod",
        "listPods",
        "deletePod",
        "podAction",
        "getPodLogs",
        "listGpuTypes",
        "listPodBilling",
    }
    with pytest.raises(jsonschema.ValidationError):
        _validate(spec, creates(simulator)[0]._replace(body={"name": "n", "imageName": "from v1"}))


def _with_newer_fields(spec):
    schemas = spec["components"]["schemas"]
    words = {"type": "array", "items": {"type": "string"}}
    schemas["BaseContainerConfig"]["properties"] |= {"entrypoint": words, "cmd": words}
    filters = {name: {"type": "integer"} for name in ("minRamPerGpu", "minVcpuCountPerGpu")}
    schemas["CreateGpuConfig"]["allOf"][1]["properties"] |= filters
    paging = {"nextCursor": {"type": ["string", "null"]}, "hasNextPage": {"type": "boolean"}}
    schemas["ListPodsResponse"]["properties"]["pagination"] = {
        "properties": paging,
        "required": [*paging],
    }
    spec["paths"]["/v2/pods"]["get"]["parameters"].append(
        {"name": "cursor", "schema": {"type": "string"}}
    )
    return spec


def _validate(spec, call):
    def resolved(node):
        kind, _, name = node.get("$ref", "").removeprefix("#/components/").partition("/")
        return spec["components"][kind][name] if name else node

    def check(value, schema):
        jsonschema.Draft202012Validator({**schema, "components": spec["components"]}).validate(
            value
        )

    url = urlsplit(call.target)
    parts = url.path.split("/")
    path = url.path if url.path in spec["paths"] else "/".join([*parts[:3], "{id}", *parts[4:]])
    operation = spec["paths"][path][call.method.lower()]
    parameters = {p["name"]: p["schema"] for p in map(resolved, operation.get("parameters", []))}
    for name, text in parse_qsl(url.query):
        typed = {"array": text.split(","), "integer": int(text) if text.isdigit() else text}
        check(typed.get(parameters[name].get("type"), text), parameters[name])
    if "requestBody" in operation:
        check(call.body, operation["requestBody"]["content"]["application/json"]["schema"])
    for content in resolved(operation["responses"][str(call.status)]).get("content", {}).values():
        check(
            call.answer.decode() if isinstance(call.answer, bytes) else call.answer,
            content["schema"],
        )
    return operation["operationId"]
