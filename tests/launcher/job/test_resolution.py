"""What a plan makes of a job's requirements, against an index with real packages' metadata."""

import re
import socket
import sys
from pathlib import Path

import pytest

from podguard.job.requirements import conda
from podguard.providers.sim.scenario import GpuSpec, HostSpec, ImageSpec
from tests.support import git, parts, run, write
from tests.support.indexes import Index
from tests.support.plans import dry_run, refusal
from tests.support.rentals import A40, BLACKWELL, RTX_5090, V100, podguard

pytestmark = pytest.mark.heavy

DEFAULT = "runpod/pytorch:1.0.2-cu1281-torch280-ubuntu2404"
OLD = "runpod/pytorch:2.4.1-py3.12-cuda12.4.1-devel-ubuntu22.04"
IMAGE = ImageSpec(torch="2.8.0+cu128", require_cuda="12.8", env=("PYTHON_VERSION=3.12.3",))
GPUS = (GpuSpec(V100, 0.2), GpuSpec(BLACKWELL, 0.3), GpuSpec(A40, 0.4))


@pytest.fixture
def market(cloud, index, monkeypatch):
    """Offer a V100, a Blackwell and an A40, the cheapest first, with an image of Python 3.12."""
    index.folders.insert(0, parts.part("index-metadata"))
    write({"job.py": "import torch"})

    def start(name=DEFAULT, gpus=GPUS, image=IMAGE):
        simulator = cloud(gpus=gpus, images=(image,))
        monkeypatch.setenv("PODGUARD_IMAGE", f"127.0.0.1:{simulator.server_port}/{name}")
        return simulator

    start()
    return start


def plan_with(requirements, *options):
    write({"requirements.txt": requirements})
    return dry_run("job.py", *options)


def test_the_torch_that_vllm_pins_rules_blackwell_out(market):
    plan = plan_with("vllm==0.8.5.post1")
    assert (plan.torch, plan.basis, plan.torch_pinned_by) == ("2.6.0+cu124", "read", ["vllm"])
    assert plan.gpus == [V100, A40]
    assert "pinned by vllm" in plan.text
    assert "xformers 0.0.29.post2 (from vllm)" in plan.text
    assert plan_with("vllm==0.8.5.post1", "--gpu", BLACKWELL).why.exit_code == 80
    assert plan_with("vllm==0.8.5.post1", "--gpu", BLACKWELL, "--force").gpus == [BLACKWELL]


def test_the_advice_before_renting_installs_no_torch_that_breaks_vllm(market):
    message = plan_with("vllm==0.8.5.post1", "--gpu", BLACKWELL).why.message
    assert "vllm 0.8.5.post1 needs torch==2.6.0" in message
    assert "pip install" not in message


@pytest.mark.parametrize(("requirement", "warns"), [("jax", True), ("jax[cuda13]", False)])
def test_a_framework_without_gpu_code_is_pointed_out(market, requirement, warns):
    write({"job.py": "import jax"})
    plan = plan_with(f"{requirement}==0.8.0")
    assert any("Ask for jax[cuda12]" in warning for warning in plan.warnings) == warns
    assert (V100 in plan.gpus) == warns, "CUDA 13 has dropped Volta"


@pytest.mark.parametrize("requirement", ["vllm==0.35.0", "jax[cuda13]==0.8.0"])
def test_the_driver_floor_is_that_of_the_packages(market, requirement):
    old_host = GpuSpec(BLACKWELL, 0.3, hosts=(HostSpec(cuda="12.8"),))
    market(gpus=(old_host, GpuSpec(A40, 0.4)))
    plan = plan_with(requirement)
    assert [(offer["gpu"], offer["min_cuda"]) for offer in plan.offers] == [(A40, "13.0")]
    assert "a driver with CUDA 13.0 or later" in plan.text


@pytest.mark.parametrize("requirements", ["timm", "torch>=2.4\ntorchvision", "torch==2.8.0+cu128"])
def test_the_images_torch_stays_where_it_will_do(market, index, requirements):
    index.add("torch", "2.9.0")
    plan = plan_with(requirements)
    assert (plan.torch, plan.packages["torch"]) == ("2.8.0+cu128", "2.8.0+cu128")
    assert (plan.torch_pinned_by, plan.warnings) == ([], [])


def test_the_images_torchvision_counts_with_its_own_requirement(market, index):
    index.add("torchvision", "0.21.0", "torch==2.6.0")
    assert plan_with("torch==2.6.0\ntorchvision").packages["torchvision"] == "0.21.0"
    write({"requirements.txt": "torch==2.6.0\ntorchvision==0.23.0"})
    assert "torch==2.8.0" in refusal("job.py")


def test_a_folder_outside_the_project_is_refused_with_the_way_to_run_it(market, monkeypatch):
    write({"proj/requirements.txt": "-e ../libs/common", "proj/job.py": ""})
    write({"libs/common/pyproject.toml": PYPROJECT})
    assert "add --workdir proj" in refusal("proj/job.py")
    top = Path.cwd()
    monkeypatch.chdir("proj")
    assert f"Run podguard in {top}, with --workdir proj." in refusal("job.py")


@pytest.mark.parametrize("start", ["own @ ", ""])
def test_a_git_dependency_that_computes_its_list_gets_the_true_reason(market, tmp_path, start):
    write({"setup.py": "from setuptools import *\nsetup(**more())"}, tmp_path / "own")
    for step in ("init", "add .", "commit -m first"):
        git("-C", tmp_path / "own", *step.split())
    plan = plan_with(f"{start}git+file://{tmp_path}/own")
    assert re.fullmatch(r".* line 1: only building .* would tell its dependencies", *plan.unjudged)
    assert plan.warnings == []


def test_where_nothing_resolves_markers_are_still_judged_by_the_pods_python(market):
    pins = "torch==2.4.1 ; python_version >= '3.12'\ntorch==2.6.0 ; python_version < '3.12'"
    plan = plan_with(f"--no-index\n{pins}", "--force")
    assert (plan.torch, plan.basis) == ("2.4.1+cu121", "guessed")


PYPROJECT = "[project]\nname = 'p'\nversion = '1'\n"
FOR_WINDOWS = "torch==2.7.1+cpu ; sys_platform == 'win32'"
PINS = {
    "markers": ({"requirements.txt": f"{FOR_WINDOWS}\ntorch==2.4.1 ; os_name == 'posix'"}, []),
    "capitals": ({"requirements.txt": "Torch==2.4.1"}, []),
    "hashes and continued lines": (
        {"requirements.txt": "# a \\\ntorch\\\n==2.4.1 --hash=sha256:00"},
        [],
    ),
    "an include from outside": (
        {"requirements.txt": "-r ../base.txt", "../base.txt": "torch==2.4.1"},
        [],
    ),
    "a constraint": ({"requirements.txt": "torch\n-c c.txt", "c.txt": "torch==2.4.1"}, []),
    "UTF-16": ({"requirements.txt": "torch==2.4.1\r\n".encode("utf-16")}, []),
    "an editable install": (
        {"pyproject.toml": f"{PYPROJECT}dependencies = ['torch==2.4.1']"},
        ["--setup", "pip install -e ."],
    ),
    "a later line of the setup": (
        {},
        ["--setup", "pip install -q einops && mkdir d; pip install 'torch==2.4.1'"],
    ),
    "joined options": ({"gpu.txt": "torch==2.4.1"}, ["--setup", "pip install -qr gpu.txt"]),
    "Poetry, for one Python": (
        {"pyproject.toml": "[tool.poetry.dependencies.torch]\nversion = '~2.4'\npython = '3.12'"},
        [],
    ),
    "conda, with spaces": ({"environment.yml": "dependencies:\n- pytorch >= 2.3, <2.5"}, []),
    "after the setup": (
        {"requirements.txt": "einops"},
        ["--after-setup", "python -m pip install torch==2.4.1"],
    ),
    "an extra": (
        {"pyproject.toml": f"{PYPROJECT}optional-dependencies.GPU = ['torch==2.4.1']"},
        ["--extra", "gpu"],
    ),
    "a group": (
        {"pyproject.toml": f"{PYPROJECT}[dependency-groups]\ntrain = ['torch==2.4.1']"},
        ["--extra", "train"],
    ),
    "Poetry": (
        {"pyproject.toml": "[tool.poetry.dependencies]\npython = '^3.10'\ntorch = '~2.4'"},
        [],
    ),
    "PDM": (
        {"pyproject.toml": f"{PYPROJECT}[tool.pdm.dev-dependencies]\nt = ['torch==2.4.1']"},
        ["--extra", "t"],
    ),
    "setup.py": (
        {"setup.py": "from setuptools import *\nR = ['torch==2.4.1']\nsetup(install_requires=R)"},
        [],
    ),
    "setup.cfg": (
        {
            "setup.py": "import setuptools\nsetuptools.setup()",
            "setup.cfg": "[options]\ninstall_requires =\n  torch==2.4.1",
        },
        [],
    ),
    "inline metadata": (
        {"job.py": "# /// script\n# dependencies = ['torch==2.4.1']\n# ///\nimport torch"},
        [],
    ),
    "conda": (
        {"environment.yml": "dependencies:\n- python=3.12\n- pytorch::pytorch=2.4.1\n- mkl"},
        [],
    ),
    "pip inside conda": ({"environment.yml": "dependencies:\n- pip:\n  - torch==2.4.1"}, []),
}


@pytest.mark.parametrize(("files", "options"), PINS.values(), ids=PINS)
def test_a_pin_is_seen_wherever_it_stands(market, files, options):
    write(files)
    plan = dry_run("job.py", *options)
    assert (plan.torch, plan.basis, plan.warnings) == ("2.4.1+cu121", "read", [])
    assert plan.gpus == [V100, A40]


@pytest.mark.parametrize(("cuda", "variants"), [("11.3.1", ["cu113"]), ("10.2", []), ("9.9", [])])
def test_a_conda_environment_gets_torch_for_the_cuda_that_it_names(cuda, variants):
    write({"environment.yml": f"dependencies: [pytorch=1.11, cudatoolkit={cuda}]"})
    torch, *indexes = conda.read("environment.yml", Path("environment.yml"), ()).lines
    assert torch.text == "torch==1.11.*"
    assert [line.text.rpartition("/")[2] for line in indexes] == variants


def test_a_conda_name_is_taken_only_if_it_is_known_on_pypi_or_imported():
    write({"environment.yml": "dependencies: [hydra-core=1.3, plyfile, ffmpeg]"})
    found = conda.read("environment.yml", Path("environment.yml"), ["plyfile"])
    assert [line.text for line in found.lines] == ["hydra-core==1.3.*", "plyfile"]
    assert found.left_out == ["ffmpeg"]


def test_a_torch_without_a_wheel_for_the_images_python_gets_another(market):
    plan = plan_with("torch==2.1.2")
    assert (plan.torch, plan.python) == ("2.1.2+cu121", "3.11")
    message = refusal("job.py", "--setup", "pip install torch==2.1.2")
    assert message.startswith("--setup: Because torch==2.1.2 has no wheels with a matching Python")


def test_an_image_whose_python_is_unknown_may_have_the_one_that_suits(market, index):
    market(image=ImageSpec(env=("PYTHON_VERSION=",)), name="pytorch/pytorch:2.7.1-cuda12.8-cudnn9")
    index.add("old", "1.0", "torch", tag="cp311-cp311-manylinux_2_17_x86_64")
    plan = plan_with("old")
    assert (plan.torch, plan.python) == ("2.7.1+cu128", None)
    assert "3.11, unless" in plan.text


def test_a_project_that_is_no_package_gets_the_python_that_it_asks_for(market):
    write(
        {
            "pyproject.toml": f"{PYPROJECT}requires-python = '>=3.13'\ndependencies = ['einops']",
            "job.py": "",
        }
    )
    assert dry_run("job.py").python == "3.13"


def test_a_package_that_is_hard_to_build_gets_the_python_that_has_its_wheel(market, index):
    index.add("numpy", "1.21.0", tag="cp39-cp39-manylinux_2_17_x86_64")
    metadata = "Metadata-Version: 2.2\nName: numpy\nVersion: 1.21.0\n"
    index.add_source_release("numpy", "1.21.0", {"PKG-INFO": metadata})
    write({"job.py": "import numpy"})
    assert plan_with("numpy==1.21.0").python == "3.9"


def test_the_images_c_library_decides_among_wheels(market, index):
    index.add("fast", "1.0", tag="py3-none-manylinux_2_28_x86_64")
    index.add("fast", "2.0", tag="py3-none-manylinux_2_39_x86_64")
    assert plan_with("fast").packages == {"fast": "2.0"}
    market(OLD)
    assert plan_with("fast").packages == {"fast": "1.0"}


@pytest.mark.parametrize(
    ("source", "gpus"),
    [
        ("import flash_attn", [BLACKWELL, A40]),
        ("load(attn_implementation='flash_attention_2')", [BLACKWELL, A40, V100]),
        ("try: import flash_attn\nexcept ImportError: pass", [BLACKWELL, A40, V100]),
    ],
)
def test_flash_attention_needs_ampere_and_its_source_release_defeats_nothing(market, source, gpus):
    write({"job.py": source})
    plan = plan_with("flash-attn")
    assert plan.gpus == gpus
    assert (plan.packages["flash-attn"], "einops" in plan.packages) == ("2.8.3", True)
    assert plan.offers[0]["verdict"] == "pass"


@pytest.mark.parametrize(
    ("source", "arguments", "gpus"),
    [
        ("TrainingArguments(bf16=True)", [], [BLACKWELL, A40, V100]),
        ("", ["--", "--bf16"], [BLACKWELL, A40, V100]),
        ("", ["--", "--bf16", "false"], [V100, BLACKWELL, A40]),
        ("t = {'fp16': torch.float16, 'bf16': torch.bfloat16}", [], [BLACKWELL, A40, V100]),
        ("# bf16=True", [], [V100, BLACKWELL, A40]),
        ("t = torch.bfloat16 if torch.cuda.is_bf16_supported() else 0", [], [V100, BLACKWELL, A40]),
        ("with te.fp8_autocast(): pass", [], [BLACKWELL, V100, A40]),
        ("def unused():\n    torch._scaled_mm()", [], [V100, BLACKWELL, A40]),
        ("log(get_device_capability())\nt = torch.bfloat16", [], [BLACKWELL, A40, V100]),
        ("", ["--gpu", "sm_80+"], [BLACKWELL, A40]),
        ("", ["--gpu", "Ampere+"], [BLACKWELL, A40]),
        ("", ["--gpu", "ada+,v100"], [V100, BLACKWELL]),
    ],
)
def test_what_the_source_or_the_user_asks_of_a_card(market, source, arguments, gpus):
    write({"job.py": source})
    assert dry_run("job.py", *arguments).gpus == gpus


def test_what_the_source_only_seems_to_need_drops_no_gpu(market):
    market(gpus=GPUS[:1])
    write({"job.py": "\nTrainingArguments(bf16=True)"})
    plan = dry_run("job.py")
    assert plan.gpus == [V100]
    assert "bf16 (job.py, line 2) may need sm_80 or later" in plan.warnings[0]


def test_a_named_gpu_overrules_what_a_package_needs(market):
    market(gpus=GPUS[:1])
    write({"job.py": "import flash_attn"})
    assert "needs sm_80 or later" in plan_with("flash-attn").why.message
    plan = dry_run("job.py", "--gpu", "v100")
    assert (plan.gpus, "needs sm_80" in plan.warnings[0]) == ([V100], True)
    assert "as in sm_80+" in refusal("job.py", "--gpu", "a100+")


def test_no_build_code_runs_at_home(market, index, tmp_path):
    leaves_a_mark = f"open({str(tmp_path / 'ran')!r}, 'w')\nfrom setuptools import setup\n"
    readable = {"setup.py": f"{leaves_a_mark}setup(install_requires=['torch==2.4.1'])"}
    index.add_source_release("readable", "1.0", readable)
    index.add_source_release("hidden", "1.0", {"setup.py": f"{leaves_a_mark}setup(**more())"})
    index.add_source_release("linked", "1.0", readable)
    write({"own/setup.py": f"{leaves_a_mark}setup(name='own')", "sitecustomize.py": leaves_a_mark})
    plan = plan_with("readable\n-e ./own")
    assert (plan.torch, plan.offers[0]["verdict"]) == ("2.4.1+cu121", "pass")
    assert plan_with(index.url.replace("simple", "files/linked-1.0.tar.gz")).torch == "2.4.1+cu121"
    plan = plan_with("hidden\ntorch==2.4.1")
    assert (plan.torch, plan.offers[0]["verdict"]) == ("2.4.1+cu121", "unknown")
    assert "only building hidden==1.0" in plan.unjudged[0]
    assert not (tmp_path / "ran").exists()


def test_a_torch_that_the_table_lacks_is_read_by_ranges_and_remembered(market, index):
    index.add_under_another_version(parts.part("project-wheels/torch-2.14.1-*"), "2.99.0")
    market(image=ImageSpec(env=("PYTHON_VERSION=3.11.9",)))
    plan = plan_with("torch==2.99.0")
    assert (plan.torch, plan.gpus) == ("2.14.1+cu130", [BLACKWELL, A40])
    assert 0 < index.bytes_sent < 3e6
    index.requests.clear()
    assert plan_with("torch>2.98").gpus == [BLACKWELL, A40]
    assert index.downloads() == []


def test_an_index_without_ranges_leaves_that_torch_unknown(market, index):
    index.add_under_another_version(parts.part("project-wheels/torch-2.14.1-*"), "2.99.0")
    index.sends_ranges = False
    market(image=ImageSpec(env=("PYTHON_VERSION=3.11.9",)))
    plan = plan_with("torch==2.99.0")
    assert (plan.torch, {offer["verdict"] for offer in plan.offers}) == (None, {"unknown"})
    assert index.bytes_sent < 100e6


def test_a_second_plan_asks_the_index_nothing(market, index):
    first = plan_with("vllm==0.8.5.post1")
    index.requests.clear()
    assert (dry_run("job.py"), index.requests) == (first, [])


@pytest.mark.parametrize("trouble", ["refuses", "is silent", "wants a login"])
def test_without_an_index_the_plan_goes_on_and_nothing_passes(market, serve, trouble):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = {
            "refuses": "http://127.0.0.1:9",
            "is silent": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "wants a login": serve(lambda _: (401, {}, b"")),
        }[trouble].replace("//", "//me:hunter2@")
        plan = plan_with(f"--index-url {url}/simple\ntimm")
    assert {offer["verdict"] for offer in plan.offers} == {"unknown"}
    assert "could not be resolved" in plan.warnings[0]
    assert "hunter2" not in plan.text


def test_without_an_index_a_pin_is_still_a_guess(market):
    lines = "--index-url http://127.0.0.1:9\ntorch==2.7.1+cpu ; os_name == 'nt'\ntorch==2.4.1"
    plan = plan_with(lines)
    assert (plan.torch, plan.basis, plan.gpus) == ("2.4.1+cu121", "guessed", [V100, A40])


@pytest.mark.parametrize(
    "files",
    [
        {"requirements.txt": "--extra-index-url URL\ntorch==2.7.1+cu118"},
        {"requirements.txt": "--index-url URL\ntorch==2.7.1"},
        {
            "pyproject.toml": f"""{PYPROJECT}dependencies = ['torch']
            [tool.uv]
            sources.torch.index = 'pt'
            index = [{{name = 'pt', url = 'URL', explicit = true}}]"""
        },
    ],
)
def test_the_projects_own_index_counts(market, tmp_path, files):
    with Index(tmp_path / "other") as other:
        other.add("torch", "2.7.1+cu118")
        write({name: content.replace("URL", other.url) for name, content in files.items()})
        assert dry_run("job.py").torch == "2.7.1+cu118"


def test_a_lock_file_is_judged_for_linux_with_its_extras_and_groups(market, index):
    for name in ("linter", "plots", "windows-only"):
        index.add(name)
    index.add("torch", "2.6.0")
    lists = """requires-python = '>=3.11'
        dependencies = ['windows-only; os_name == "nt"']
        optional-dependencies.gpu = ['torch==2.6.0']
        [dependency-groups]
        dev = ['linter']
        report = ['plots']"""
    write({"pyproject.toml": PYPROJECT + lists, "job.py": ""})
    index.folders.pop(0)
    uv = Path(sys.executable).with_name("uv")
    assert run(uv, "lock", "--python", sys.executable, "--index", index.url).returncode == 0
    assert list(dry_run("job.py").packages) == ["linter"]
    plan = dry_run("job.py", "--extra", "gpu,report", "--env", "UV_NO_DEV=1")
    assert (list(plan.packages), plan.torch) == (["plots", "torch"], "2.6.0+cu124")
    assert "it has dev, gpu, report" in refusal("job.py", "--extra", "cpu")


@pytest.mark.parametrize(
    ("requirements", "words"),
    [
        ("einops\ntrnsformers", "requirements.txt, line 2: Because trnsformers was not found"),
        ("einops==99", "requirements.txt, line 1: Because there is no version of einops==99"),
        ("torch==2.7.1\nvllm==0.8.5.post1", "0.8.5.post1 depends on torch==2.6.0"),
        ("torch=2.4.1", "line 1: 'torch=2.4.1' is not a requirement. Write == for a version."),
        ("-r more.txt", "requirements.txt, line 1: there is no file more.txt"),
    ],
)
def test_requirements_that_cannot_be_met_are_refused_for_free(market, requirements, words):
    simulator = market()
    write({"requirements.txt": requirements})
    done = podguard("run", "job.py")
    assert (done.returncode, simulator.world.pods) == (2, {})
    assert words in done.stderr
    plan = dry_run("job.py", "--force")
    assert (words in plan.warnings[0], plan.offers[0]["verdict"]) == (True, "unknown")


@pytest.mark.parametrize(
    ("files", "options"),
    [
        ({}, ["--setup", "./add-index.sh && pip install own"]),
        ({}, ["--setup", "pip install own || true"]),
        ({}, ["--setup", "git clone x && pip install -r x/requirements.txt"]),
        ({"requirements.txt": "own"}, ["--env", "PIP_FIND_LINKS=/only/in/the/image"]),
        ({"requirements.txt": "own"}, ["--python", "/opt/env/bin/python"]),
        ({"requirements.txt": "-i https://${TOKEN}@127.0.0.1:9\nown"}, []),
        ({"requirements.txt": "python-apt==2.7.7"}, []),
        ({"environment.yml": "dependencies: [{pip: [own]}]"}, []),
    ],
)
def test_what_may_yet_work_in_the_pod_is_only_warned_of(market, files, options):
    write(files)
    plan = dry_run("job.py", *options)
    assert (plan.offers[0]["verdict"], bool(plan.warnings + plan.unjudged)) == ("unknown", True)


@pytest.mark.parametrize("name", ["pixi.toml", "requirements/base.txt", "Pipfile"])
def test_a_dependency_file_that_is_not_read_is_named(market, name):
    write({name: ""})
    (warning,) = dry_run("job.py").warnings
    assert f"does not read {name}" in warning


def swaps(plan):
    return [(offer["gpu"], offer["swap"] and offer["swap"]["torch"]) for offer in plan.offers]


def test_torch_auto_puts_offers_that_need_no_change_first(market):
    market(OLD, image=ImageSpec(env=IMAGE.env))
    plan = dry_run("job.py", "--torch", "auto")
    assert swaps(plan) == [(V100, None), (A40, None), (BLACKWELL, "2.8.0+cu128")]
    assert "2.8.0+cu128, about 3.9 GB to download" in plan.text


def test_torch_auto_prefers_the_same_version_and_stays_inside_the_pins(market, index):
    market(OLD, (GpuSpec(RTX_5090, 1),), ImageSpec(env=IMAGE.env))
    assert "--torch auto installs" in plan_with("torch==2.7.0").why.message
    assert swaps(plan_with("torch==2.7.0", "--torch", "auto")) == [(RTX_5090, "2.7.0+cu128")]
    index.add("choosy", "1.0", "torch<2.8")
    assert swaps(plan_with("choosy", "--torch", "auto")) == [(RTX_5090, "2.7.1+cu128")]
    assert "meets the job's pins" in plan_with("vllm==0.8.5.post1", "--torch", "auto").why.message


def test_torch_auto_fits_the_driver_unless_a_package_was_compiled_for_the_other_cuda(market, index):
    market(gpus=(GpuSpec(A40, 1, hosts=(HostSpec(cuda="12.8"),)),))
    assert "--torch auto installs" in plan_with("torch==2.14.0").why.message
    assert swaps(plan_with("torch==2.14.0", "--torch", "auto")) == [(A40, "2.14.0+cu126")]
    assert plan_with("vllm==0.35.0", "--torch", "auto").why.exit_code == 81
