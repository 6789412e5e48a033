"""`podguard k8s`, and its manifests on a real control plane."""

import base64
import contextlib
import copy
import json
import os
import subprocess
import sys

import pytest
from ruamel.yaml import YAML

from podguard.images.facts import ImageFacts
from podguard.images.guess import Contents
from podguard.offline.kubernetes.workloads import Guard
from podguard.providers.sim.scenario import ImageSpec
from tests.support import ROOT, eventually, parts, run, write
from tests.support.machines import card, environment, torch_files
from tests.support.rentals import podguard

pytestmark = pytest.mark.slow

GPU = "resources: {limits: {nvidia.com/gpu: 1}}"
OTHERS = f"""\
# A first comment
---
apiVersion: v1
kind: Pod
metadata: {{name: pod}}
spec:
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
        - matchExpressions: [{{key: zone, operator: In, values: [a]}}]
        - matchFields: [{{key: metadata.name, operator: In, values: [special]}}]
  containers:
  - {{name: main, image: "IMAGE", command: [serve], args: ["on"], {GPU}}}
  - {{name: sidecar, image: other}}  # no GPU
---
apiVersion: batch/v1
kind: CronJob
metadata: {{name: nightly, namespace: kube-public}}
spec:
  schedule: "@daily"
  jobTemplate:
    spec:
      template:
        spec:
          restartPolicy: Never
          containers: [{{name: main, image: "IMAGE", command: [train], {GPU}}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {{name: service}}
spec:
  selector: {{matchLabels: {{app: a}}}}
  template:
    metadata: {{labels: {{app: a}}}}
    spec:
      containers: [{{name: main, image: "IMAGE", command: [serve], {GPU}}}]
"""
SHARED = f"""\
apiVersion: v1
kind: List
items:
- apiVersion: v1
  kind: Pod
  metadata: {{name: one}}
  spec: &spec
    restartPolicy: Never
    containers:
    - &first {{name: first, image: "IMAGE", command: [train], {GPU}}}
    - {{<<: *first, name: second}}
    - &cpu {{<<: *first, name: cpu, resources: {{}}}}
- {{apiVersion: v1, kind: Pod, metadata: {{name: two, namespace: kube-public}}, spec: *spec}}
- {{apiVersion: v1, kind: Pod, metadata: {{name: cpu}}, spec: {{<<: *spec, containers: [*cpu]}}}}
"""
AS_WRITTEN = f"""\
kind: Pod
metadata:
  annotations: {{build: 2024-13-01, at: 2024-01-01T10:00:00.123456789Z}}
spec:
  containers:
  - name: main
    image: IMAGE
    command:
    - sh  # why
    - -c
    - |
      one
      two
    # - --debug
    {GPU}
"""
AS_JSON = json.dumps(
    {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "json", "labels": {"on": "no"}, "annotations": {"mood": "🙂"}},
        "spec": {
            "containers": [
                {
                    "name": "main",
                    "image": "IMAGE",
                    "command": ["train"],
                    **YAML(typ="safe").load(GPU),
                }
            ]
        },
    }
)

OPERATORS = (ROOT / "tests/cases/operators.yaml").read_text().replace("GPU", GPU)
REPLACED = OTHERS.replace(
    "      template:\n", "      podReplacementPolicy: TerminatingOrFailed\n      template:\n"
)
CLAIMS = """\
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: large}
spec: {selectors: [{cel: {expression: "device.driver == 'gpu.nvidia.com'"}}]}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: both}
spec:
  spec:
    devices:
      requests:
      - {name: gpu, exactly: {deviceClassName: gpu.nvidia.com}}
      - {name: net, exactly: {deviceClassName: net.example.com}}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata: {name: either}
spec:
  devices:
    requests:
    - name: gpu
      firstAvailable:
      - {name: a, deviceClassName: large}
      - {name: b, deviceClassName: mig.nvidia.com}
---
apiVersion: v1
kind: Pod
metadata: {name: claims}
spec:
  resourceClaims:
  - {name: a, resourceClaimTemplateName: both}
  - {name: b, resourceClaimName: either}
  - {name: c, resourceClaimName: elsewhere}
  containers:
  - {name: both, image: "IMAGE", command: [x], resources: {claims: [{name: c}, {name: a}]}}
  - {name: either, image: "IMAGE", command: [x], resources: {claims: [{name: b}]}}
  - {name: net, image: "IMAGE", command: [x], resources: {claims: [{name: a, request: net}]}}
  - {name: unseen, image: "IMAGE", command: [x], resources: {claims: [{name: c}]}}
  - {name: none, image: "IMAGE", command: [x]}
"""


@pytest.fixture
def guarded(cloud):
    """Return the result for a manifest whose image is torch 2.4.1 on a CUDA 12.4 base."""
    port = cloud(images=(ImageSpec(require_cuda="12.4"),)).server_port
    image = f"127.0.0.1:{port}/pytorch:2.4.1-cuda12.4"

    def transform(text, *options):
        text = text.replace("pytorch/pytorch:2.4.1-cuda12.4-cudnn9-runtime", image)
        done = podguard("k8s", "-", *options, input=text.replace("IMAGE", image))
        assert done.returncode == 0, done.stderr
        transform.notes = done.stderr
        return done.stdout

    return transform


def test_comments_order_and_the_users_alternatives_are_kept(guarded):
    text = guarded(OTHERS)
    pod, cron, deployment, *config_maps = YAML().load_all(text)
    assert text.index("# A first comment") < text.index("# no GPU")
    main, sidecar = pod["spec"]["containers"]
    assert main["command"][-2:] == ["--", "serve"]
    assert main["args"] == ["on"]
    assert "command" not in sidecar
    terms = pod["spec"]["affinity"]["nodeAffinity"][
        "requiredDuringSchedulingIgnoredDuringExecution"
    ]["nodeSelectorTerms"]
    assert sum("matchFields" in term for term in terms) == len(terms) / 2
    assert sum("'zone'" in str(term) for term in terms) == len(terms) / 2
    for label in ("gpu.compute.major", "cuda.runtime-version"):
        assert all(label in str(term) for term in terms)
    (rule,) = cron["spec"]["jobTemplate"]["spec"]["podFailurePolicy"]["rules"]
    assert (rule["action"], rule["onExitCodes"]["values"]) == ("FailJob", [83, 84])
    assert "podFailurePolicy" not in deployment["spec"]
    assert [each["metadata"].get("namespace") for each in config_maps] == [None, "kube-public"]
    assert guarded(text) == text


def test_what_anchors_share_is_changed_in_each_place_on_its_own(guarded):
    listed, *config_maps = YAML().load_all(guarded(SHARED))
    one, two, cpu = (pod["spec"] for pod in listed["items"])
    assert [len(each.get("volumeMounts", ())) for each in one["containers"]] == [1, 1, 0]
    assert [len(each["command"]) for each in one["containers"]] == [4, 4, 1]
    assert two == one
    assert set(cpu) == {"restartPolicy", "containers"}
    assert [each["metadata"].get("namespace") for each in config_maps] == [None, "kube-public"]


def test_comments_scripts_dates_and_other_documents_stay_as_written(guarded):
    untouched = "# Source: empty.yaml\n--- # settings\nkind:   ConfigMap\ndata: &d { a: b }\n---\n"
    text = guarded(untouched + AS_WRITTEN)
    assert text.startswith(untouched)
    assert AS_WRITTEN[AS_WRITTEN.index("    - sh") :] in text
    assert "2024-13-01" in text
    assert "2024-01-01T10:00:00.123456789Z" in text


def test_a_kind_that_cannot_be_gated_is_named_and_left_alone():
    text = (
        "apiVersion: batch.volcano.sh/v1alpha1\nkind: Job\nmetadata: {name: v}\n"
        f"spec: {{tasks: [{{containers: [{{image: a, {GPU}}}]}}]}}\n"
    )
    done = podguard("k8s", "-", input=text)
    assert (done.returncode, done.stdout) == (0, text)
    assert "Job v has NO GATE" in done.stderr


def test_an_images_own_command_is_kept_from_kubernetes_expansion():
    pod = YAML().load(f"kind: Pod\nspec: {{containers: [{{name: a, image: a, {GPU}}}]}}")
    image = ImageFacts("a", "a", command=(("sh", "-c"), ("echo $$ $(date)",)))
    Guard(lambda _: image).apply([pod])
    assert pod["spec"]["containers"][0]["command"][-3:] == ["sh", "-c", "echo $$$$ $$(date)"]


@pytest.mark.parametrize("python", ["", "3.12"])
def test_an_image_that_may_lack_python_is_pointed_out(python):
    pod = YAML().load(f"kind: Pod\nspec: {{containers: [{{image: a, command: [bash], {GPU}}}]}}")
    guard = Guard(lambda name: ImageFacts(name, name, contents=Contents(python)))
    guard.apply([pod])
    assert any("unless a has python3" in note for note in guard.notes) == (not python)


def by_name(text):
    return {each["metadata"]["name"]: each for each in YAML(typ="safe").load_all(text)}


def mappings(node):
    if isinstance(node, dict):
        yield node
    for each in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from mappings(each)


def additions(item):
    """Count the gates in front of a command, those in an init container, and the affinities."""
    commands = [
        each["command"] for each in mappings(item) if "podguard" in str(each.get("command"))
    ]
    in_front = sum(command[0] == "python3" for command in commands)
    placed = sum("gpu.compute" in str(each.get("affinity")) for each in mappings(item))
    return in_front, len(commands) - in_front, placed


def test_each_operator_gets_what_it_can_take_and_the_rest_is_said(guarded):
    text = guarded(OPERATORS)
    notes = guarded.notes.splitlines()
    found = {name: additions(item) for name, item in by_name(text).items() if "spec" in item}
    assert found == {
        **dict.fromkeys(("pytorch", "leader"), (2, 0, 2)),
        **dict.fromkeys(("tensorflow", "jobset", "volcano", "own-server", "argo-cron"), (1, 0, 1)),
        **dict.fromkeys(("mpi", "ray", "ray-service"), (0, 1, 1)),
        **dict.fromkeys(("runtime", "knative", "argo-template"), (1, 0, 0)),
        **dict.fromkeys(("train-job", "from-runtime", "spark"), (0, 0, 0)),
        "wrapper": (1, 1, 2),
        "argo": (4, 0, 3),
        "argo-cluster": (0, 0, 1),
    }

    def named(words):
        return {note.split()[2].rstrip(":") for note in notes if words in note}

    ungated = {"train-job", "from-runtime", "spark", "argo-template", "argo-cluster"}
    assert named("has NO GATE") == ungated | {"runtime"}
    assert named("has no affinity") == {"runtime", "knative"}
    assert "podFailurePolicy" not in text
    config_maps = [each for each in YAML().load_all(text) if each["kind"] == "ConfigMap"]
    assert [each["metadata"].get("namespace") for each in config_maps] == [None, "kube-public"]
    assert guarded(text) == text


def test_no_affinity_leaves_the_users_own_and_adds_the_same_gates(guarded):
    text = OTHERS + "---\n" + OPERATORS
    full, bare = by_name(guarded(text)), by_name(guarded(text, "--no-affinity"))
    assert [additions(each) for each in bare.values()] == [
        (*additions(each)[:2], 0) for each in full.values()
    ]
    assert "has no affinity" not in guarded.notes
    assert "TrainingRuntime runtime has NO GATE for a TrainJob" in guarded.notes
    assert bare["argo"]["spec"]["affinity"] == by_name(OPERATORS)["argo"]["spec"]["affinity"]


@pytest.mark.parametrize(
    ("name", "old", "new", "expected"),
    [
        ("knative", "{spec: {containers", "{spec: {affinity: {}, containers", (1, 0, 1)),
        ("own-server", "Mode: Standard", "Mode: Knative", (1, 0, 0)),
        ("volcano", "\n  tasks:", "\n  plugins: {ray: []}\n  tasks:", (0, 1, 1)),
        ("leader", "kind: LeaderWorkerSet", "kind: HomeMade", (0, 2, 2)),
        ("runtime", "kind: TrainingRuntime", "kind: ClusterTrainingRuntime", (0, 0, 0)),
    ],
)
def test_a_setting_or_another_kind_changes_what_is_added(guarded, name, old, new, expected):
    assert additions(by_name(guarded(OPERATORS.replace(old, new)))[name]) == expected


def test_an_argo_template_keeps_the_affinity_that_it_had(guarded):
    spec = by_name(guarded(OPERATORS))["argo"]["spec"]
    container, script, _, cpu = spec["templates"]
    for template, key, other in [(container, "zone", "rack"), (script, "rack", "zone")]:
        terms = [each for each in mappings(template) if "matchExpressions" in each]
        assert {(key in str(term), other in str(term)) for term in terms} == {(True, False)}
    assert "gpu.compute" not in str([spec["affinity"], cpu])
    assert script["script"]["command"][-2:] == ["--", "python"]
    mounts = container["container"]["volumeMounts"] + container["sidecars"][0]["volumeMounts"]
    assert len({mount["mountPath"] for mount in mounts}) == 2


@pytest.mark.parametrize(
    "spec",
    [
        f"templates: [{{script: {{image: a, source: x, {GPU}}}}}]",
        f"templates: [{{container: {{image: '{{{{a}}}}', {GPU}}}}}]",
        f"templates: [{{container: {{image: a, {GPU}}}, podSpecPatch: 'containers: [image: b]'}}]",
        f"templates: [{{container: {{image: a, {GPU}}}}}], templateDefaults: {{container: {{}}}}",
        f"templates: [{{container: {{command: [x], {GPU}}}}}]",
        "templates: [{resource: {manifest: 'limits: {nvidia.com/gpu: 1}'}}]",
    ],
)
def test_where_argo_may_run_another_command_none_is_made_up(spec):
    workflow = YAML().load(
        f"{{apiVersion: argoproj.io/v1alpha1, kind: Workflow, spec: {{{spec}}}}}"
    )
    before = copy.deepcopy(workflow)
    guard = Guard(lambda name: ImageFacts(name, name, command=(("serve",), ("--all",))))
    assert (guard.apply([workflow]), workflow) == ([], before)
    assert sum("NO GATE" in note for note in guard.notes) == 1


def test_the_init_container_runs_as_the_worker_would_and_stops_only_a_failed_gate(guarded):
    found = by_name(run(parts.program("envsubst"), input=guarded(OPERATORS)).stdout)
    pod = found["ray"]["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["template"]["spec"]
    (worker,), (fetch, gate) = pod["containers"], pod["initContainers"]
    assert "podguard" not in str([worker, fetch])
    assert all(gate[key] == worker[key] for key in ("image", "env", "resources", "securityContext"))
    assert [mount["name"] for mount in gate["volumeMounts"]] == ["data", "podguard"]
    (files,) = {
        tuple(each["binaryData"].items()) for each in found.values() if "binaryData" in each
    }
    write({name: base64.b64decode(content) for name, content in files}, "mounted")
    line = gate["command"][2].replace(gate["volumeMounts"][1]["mountPath"], "mounted")

    def start(python, **settings):
        env = {**card(**settings), "PATH": str(python.parent), "PODGUARD_STATIC": "1"}
        return run("/bin/sh", "-c", line, env=env | {"PODGUARD_PYTHON": str(python)})

    torch, bare = environment("torch-env", torch_files()), environment("bare-env", {})
    good, bad, unknown = start(torch), start(torch, sm=120), start(bare)
    assert [done.returncode for done in (good, bad, unknown)] == [0, 80, 0], good.stdout
    assert "Verdict: UNKNOWN" in unknown.stdout
    without_python = start(bare.parent)
    assert (without_python.returncode, "NO GATE" in without_python.stderr) == (0, True)


def test_a_gpu_is_found_behind_a_claim_and_an_unclear_claim_is_said(guarded):
    pod = by_name(guarded(CLAIMS))["claims"]
    gated = [each["name"] for each in pod["spec"]["containers"] if len(each["command"]) > 1]
    assert (gated, additions(pod)[2]) == (["both", "either"], 1)
    net, unseen = (note for note in guarded.notes.splitlines() if "NO GATE" in note)
    assert "net has NO GATE: the device class net.example.com" in net
    assert "unseen has NO GATE: its claim elsewhere is not in this manifest" in unseen


def test_a_second_pass_adds_no_affinity_to_a_pod_that_brings_its_own_gate(guarded):
    text = guarded(OTHERS.replace("command: [", "command: [podguard-entrypoint, --, "))
    assert ("gpu.compute" in text, "ConfigMap" in text) == (True, False)
    assert guarded(text) == text


def test_references_policies_and_quotas_that_mention_workloads_pass_to_the_letter():
    text = (
        "apiVersion: autoscaling/v2\nkind: HorizontalPodAutoscaler\n"
        "spec: {scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: a}}\n---\n"
        "apiVersion: v1\nkind: ResourceQuota\nspec: {hard: {requests.nvidia.com/gpu: 4}}\n---\n"
        "apiVersion: example.com/v1\nkind: Patch\n"
        "spec: {patch: {apiVersion: v1, kind: Pod, spec: {priority: 1}}}\n---\n"
        "apiVersion: example.com/v1\nkind: Policy\n"
        "spec: {pattern: {spec: {containers: [{resources: '?*'}]}}}\n"
    )
    done = podguard("k8s", "-", input=text)
    assert (done.returncode, done.stdout, "NO GATE" in done.stderr) == (0, text, False)


def test_the_gate_in_the_config_map_runs(guarded):
    *_, config_map = YAML().load_all(guarded(OTHERS))
    write({"gate.pyz": base64.b64decode(config_map["binaryData"]["podguard-entrypoint.pyz"])})
    done = run(sys.executable, "-I", "-S", "gate.pyz", "--version")
    assert done.stdout.startswith("podguard-entrypoint ")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "kind: [",
        "&a {kind: Pod, spec: *a}",
        "- a",
        "kind: Job\nspec: {}",
        "kind: Pod\nspec: {containers: 3}",
        "apiVersion: argoproj.io/v1alpha1\nkind: Workflow\nspec: 3",
        "kind: RayJob\nspec: {template: {spec: {containers: [{resources: {claims: [3]}}]}}}",
    ],
)
def test_a_bad_manifest_gets_one_line(text):
    done = podguard("k8s", "-", input=text)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr


@pytest.fixture
def kubectl(tmp_path):
    """A control plane in a network namespace of its own. Its nodes need no kubelet."""
    programs = parts.part("kubernetes/bin")
    if os.geteuid():
        pytest.skip("needs root, for a network namespace")
    namespace = f"podguard-test-{os.getpid()}"
    inside = [parts.program("ip"), "netns", "exec", namespace]
    cluster = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
    config = {
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": {"token": "token"}}],
        "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "x",
    }
    write({"config": json.dumps(config), "tokens": "token,admin,1,system:masters\n"}, tmp_path)
    run("openssl", "genrsa", "-out", tmp_path / "key", "2048")
    client = ["--kubeconfig=config", "--leader-elect=false", "--secure-port=0"]
    server = [
        *("--etcd-servers=http://127.0.0.1:2379", "--cert-dir=certs", "--token-auth-file=tokens"),
        *("--service-account-key-file=key", "--service-account-signing-key-file=key"),
        *("--service-account-issuer=https://localhost", "--endpoint-reconciler-type=none"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
        "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
    ]

    def call(*arguments, **options):
        return run(
            *inside,
            programs / "kubectl",
            "--kubeconfig",
            tmp_path / "config",
            *arguments,
            **options,
        )

    with contextlib.ExitStack() as stack:

        def start(name, *arguments):
            log = stack.enter_context((tmp_path / f"{name}.log").open("w"))
            process = subprocess.Popen(
                [*inside, programs / name, *arguments], cwd=tmp_path, stdout=log, stderr=log
            )
            stack.callback(process.wait)
            stack.callback(process.kill)

        subprocess.run([inside[0], "netns", "add", namespace], check=True)
        stack.callback(subprocess.run, [inside[0], "netns", "delete", namespace])
        run(*inside, inside[0], "link", "set", "lo", "up")
        start("etcd", "--data-dir=etcd", "--unsafe-no-fsync")
        start("kube-apiserver", *server)
        eventually(lambda: call("get", "--raw", "/readyz").returncode == 0, 150)
        start("kube-controller-manager", *client, "--controllers=job")
        start("kube-scheduler", *client)
        yield call


def node(name, capability, cuda):
    numbers = {"gpu.compute": capability.split("."), "cuda.runtime-version": cuda.split(".")}
    labels = {
        f"nvidia.com/{key}.{part}": n
        for key, pair in numbers.items()
        for part, n in zip(("major", "minor"), pair, strict=True)
    }
    room = {"cpu": "8", "memory": "32Gi", "pods": "10", "nvidia.com/gpu": "1"}
    return json.dumps(
        {
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": name, "labels": labels},
            "status": {"capacity": room, "allocatable": room},
        }
    )


def test_the_jobs_pod_lands_on_the_compatible_node_only(guarded, kubectl):
    def job_pod():
        pods = json.loads(kubectl("get", "pods", "-o", "json").stdout)["items"]
        return pods[0] if pods else {"status": {}, "spec": {}}

    for described in [("blackwell", "12.0", "13.0"), ("old-driver", "8.6", "12.2")]:
        assert kubectl("create", "-f", "-", input=node(*described)).returncode == 0
    for text, how in [
        *((text, ["--dry-run=server"]) for text in (OTHERS, SHARED, AS_JSON, CLAIMS, REPLACED)),
        ((ROOT / "examples/job.yaml").read_text(), []),
    ]:
        done = kubectl("apply", "--validate=strict", *how, "-f", "-", input=guarded(text))
        assert done.returncode == 0, done.stderr
    eventually(lambda: "2 node(s) didn't match Pod's node affinity" in str(job_pod()["status"]))
    kubectl("create", "-f", "-", input=node("a40", "8.6", "12.8"))
    assert eventually(lambda: job_pod()["spec"].get("nodeName")) == "a40"


def test_the_operators_definitions_accept_their_workloads_and_kubernetes_their_pods(
    guarded, kubectl
):
    def dry_run(*items):
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        return kubectl("create", "--validate=strict", "--dry-run=server", "-f", "-", input=listed)

    definitions = parts.part("operators")
    done = kubectl("create", "-f", definitions)
    assert done.returncode == 0, done.stderr
    wait = ("wait", "--for=condition=Established", "--timeout=120s", "-f", definitions)
    eventually(lambda: kubectl(*wait).returncode == 0, 120)  # it fails while there is no status
    kinds = {path.stem for path in definitions.iterdir()}
    items = list(by_name(guarded(OPERATORS)).values())
    defined = [item for item in items if item["kind"] in kinds]
    assert {item["kind"] for item in defined} == kinds
    done = dry_run(*defined)
    assert done.returncode == 0, done.stderr

    misplaced = copy.deepcopy(defined)
    for item in misplaced:
        deepest = [m for m in mappings(item["spec"]) if "volumes" in m] or [item["spec"]]
        deepest[0]["podFailurePolicy"] = {}
    assert dry_run(*misplaced).stderr.count("unknown field") == len(defined)

    specs = [m for m in mappings(items) if "volumes" in m and "containers" in m]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}}
    done = dry_run(*(pod | {"spec": spec} for spec in specs))
    assert (done.returncode, done.stdout.count("created")) == (0, 15), done.stderr


def test_a_volume_of_the_gates_name_is_said_to_be_in_the_way():
    text = (
        "apiVersion: v1\nkind: Pod\nmetadata: {name: p}\nspec:\n"
        "  volumes: [{name: podguard, emptyDir: {}}]\n"
        "  containers: [{name: c, image: a, resources: {limits: {nvidia.com/gpu: 1}}}]\n"
    )
    done = podguard("k8s", "-", input=text)
    assert (done.returncode, done.stdout) == (0, text)
    assert "Container c has NO GATE: its pod has another volume called podguard" in done.stderr
