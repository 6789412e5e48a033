"""Setups that really run in a simulated pod, with uv and pip, against an index on loopback."""

import json
import sys
from base64 import b64encode
from importlib import metadata
from pathlib import Path

import pytest

from podguard.providers.sim.scenario import GpuSpec, ImageSpec
from tests.support import git, parts, run, write
from tests.support.indexes import Index
from tests.support.rentals import (
    A40,
    RTX_5090,
    only_pod,
    podguard,
    results,
    run_job,
    start,
    start_job,
    strike,
    wait_for,
)

pytestmark = [pytest.mark.slow, pytest.mark.heavy]

OLD_TORCH = ImageSpec(torch="2.4.1+cu124")
WITH_BLACKWELL = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"
TOKEN = b"ghp_" + b"k3" * 18
SHOWS_A = "import a; print(a.__version__)"
SHOWS_TORCH = "import torch; print(torch.__version__, torch.ones(2).cuda().sum().item())"
PYPROJECT = "[project]\nname = 'own'\nversion = '1'\nrequires-python = '>=3.11'\n"


@pytest.fixture(autouse=True)
def tools(index):
    index.folders.insert(0, parts.part("setup-wheels"))
    index.add("a")


@pytest.fixture
def ready(cloud):
    return cloud(images=(ImageSpec(torch="2.8.0+cu128", targets=WITH_BLACKWELL),))


def succeeds(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_uv_installs_over_the_image_and_fetches_no_torch(ready, index):
    index.add_torch("2.9.0", "cu128", WITH_BLACKWELL)
    index.add("b", "1.0", "torch>=2", "a")
    write({"requirements.txt": "b"})
    after = "python -c 'import b' && echo after > made"
    done = succeeds(run_job(f"{SHOWS_A}\n{SHOWS_TORCH}", "--after-setup", after))
    assert done.stdout.endswith("1.0\n2.8.0+cu128 2.0\n")
    assert done.report["installed"] == {"a": "1.0", "b": "1.0"}
    assert not [name for name in index.downloads() if name.startswith("torch")]


def test_the_index_that_the_requirements_name_wins_over_the_pods(ready, tmp_path):
    with Index(tmp_path / "other") as other:
        other.add("a", "0.5")
        write({"requirements.txt": f"--index-url {other.url}\na"})
        done = succeeds(run_job(SHOWS_A))
    assert (done.stdout, "resolved anew" in done.stderr) == ("0.5\n", False)


def test_a_torch_from_the_projects_own_source_replaces_the_images(ready, tmp_path):
    with Index(tmp_path / "other") as other:
        other.add_torch("2.7.1+cu128", "cu128", WITH_BLACKWELL)
        source = f"sources.torch.index = 'pt'\nindex = [{{name = 'pt', url = '{other.url}'}}]"
        write({"pyproject.toml": f"{PYPROJECT}dependencies = ['torch']\n[tool.uv]\n{source}"})
        image = f"127.0.0.1:{ready.server_port}/pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime"
        assert succeeds(run_job(SHOWS_TORCH, "--image", image)).stdout == "2.7.1+cu128 2.0\n"


def test_the_images_commands_see_the_jobs_packages(ready):
    write({"requirements.txt": "a", "job.py": SHOWS_A})
    done = succeeds(podguard("run", "--", "torchrun", "--standalone", "job.py"))
    assert done.stdout == "1.0\n"


def test_the_pod_installs_what_was_judged_and_a_later_pod_the_same(ready, index):
    write({"requirements.txt": "a", "job.py": ""})
    succeeds(podguard("run", "job.py", "--dry-run"))
    index.add("a", "2.0")
    source = f"print('ready', flush=True)\n{wait_for('../go')}{SHOWS_A}"
    process, _ = start_job(source, "--restartable", "--json")
    (pod,) = ready.world.living
    index.add("a", "1.0+later")
    with ready.world.lock:
        ready.world.strike("pod-lost", pod)
    write({"../go": ""})
    *lines, report = process.communicate()[0].splitlines()
    report = json.loads(report)
    assert (lines[-1], len(report["attempts"])) == ("1.0", 2)
    assert report["installed"] == {"a": "1.0"}


FORMATS = {
    "inline": {"job.py": f"# /// script\n# dependencies = ['a']\n# ///\n{SHOWS_A}"},
    "setup.py": {"setup.py": "from setuptools import *\nsetup(name='own', install_requires=['a'])"},
    "conda": {"environment.yml": "dependencies:\n- python\n- ffmpeg\n- pip:\n  - a"},
    "an include from outside": {"requirements.txt": "-r ../base.txt", "../base.txt": "a"},
    "UTF-16": {"requirements.txt": "a\r\n".encode("utf-16")},
}


@pytest.mark.parametrize("files", FORMATS.values(), ids=FORMATS)
def test_each_format_is_installed(ready, files):
    write({"job.py": SHOWS_A} | files)
    assert succeeds(podguard("run", "job.py")).stdout == "1.0\n"
    assert results() == {}


def test_a_requirements_file_may_be_a_link(ready):
    write({"ci/requirements.txt": "a"})
    Path("requirements.txt").symlink_to("ci/requirements.txt")
    assert succeeds(run_job(SHOWS_A)).stdout == "1.0\n"


@pytest.mark.parametrize(("wanted", "version"), [(">=1", "1.0"), (">=2", "2.0")])
def test_poetrys_lock_holds_unless_the_project_has_outgrown_it(ready, index, wanted, version):
    index.add("a", "2.0"), index.add("b", "1.0", "c"), index.add("c", "1.0"), index.add("c", "2.0")
    locked = "".join(
        f"[[package]]\nname = '{n}'\nversion = '1.0'\n" for n in ("a", "b", "c", "dev")
    )
    listed = f"[tool.poetry.dependencies]\na = '{wanted}'\nb = '*'"
    write({"pyproject.toml": listed, "poetry.lock": locked})
    done = succeeds(run_job(""))
    assert done.report["installed"] == {"a": version, "b": "1.0", "c": "1.0"}
    assert ("out of date for a" in done.stderr) == (version == "2.0")


BUILT = "[build-system]\nrequires = ['setuptools']\n"


def test_a_script_gets_the_checkout_that_it_lies_in_and_not_its_release(ready, index):
    index.add("own", "2.0")
    script = "# /// script\n# dependencies = ['own[more]']\n# ///\nimport own, a; print(own.EDIT)"
    project = f"{PYPROJECT}optional-dependencies.more = ['a']\n{BUILT}"
    write({"pyproject.toml": project, "src/own.py": "EDIT = 7", "examples/job.py": script})
    assert succeeds(podguard("run", "examples/job.py")).stdout == "7\n"


def test_a_folder_beside_the_workdir_is_installed(ready):
    write({"libs/common/pyproject.toml": f"{PYPROJECT}dependencies = ['a']\n{BUILT}"})
    write({"libs/common/own.py": "", "proj/requirements.txt": "-e ../libs/common"})
    write({"proj/job.py": f"import own; {SHOWS_A}"})
    assert succeeds(podguard("run", "proj/job.py", "--workdir", "proj")).stdout == "1.0\n"


NOTES_ITS_TORCH = """import setuptools, torch.version
open("own.py", "w").write(f"BUILT_WITH = {torch.__version__!r}")
setuptools.setup(name="own", version="1", py_modules=["own"])"""


@pytest.mark.parametrize("asks_for", ["'setuptools', 'torch>=2'", "'setuptools'"])
@pytest.mark.parametrize(("pin", "version"), [("", "2.8.0+cu128"), ("torch==2.7.1", "2.7.1+cu128")])
def test_a_build_that_imports_torch_gets_the_jobs(ready, index, asks_for, pin, version):
    index.folders.append(parts.part("old-setuptools"))
    index.add("ninja")
    index.add_torch("2.7.1", "cu128", WITH_BLACKWELL)
    index.add_torch("2.9.0", "cu128", WITH_BLACKWELL)
    write({"ext/setup.py": NOTES_ITS_TORCH, "requirements.txt": f"./ext\n{pin}"})
    write({"ext/pyproject.toml": f"[build-system]\nrequires = [{asks_for}]"})
    assert succeeds(run_job("import own; print(own.BUILT_WITH)")).stdout == f"{version}\n"


def test_a_build_that_needs_pkg_resources_gets_an_older_setuptools(ready, index):
    index.folders.append(parts.part("old-setuptools"))
    script = "import pkg_resources, setuptools\nsetuptools.setup(name='old', version='1.0')"
    index.add_source_release("old", "1.0", {"setup.py": script})
    write({"requirements.txt": "old"})
    assert succeeds(run_job("")).report["installed"] == {"old": "1.0"}


@pytest.fixture
def private_repository(serve, tmp_path):
    """Serve a package over git's plain HTTP, to those who have the token."""
    write({"pyproject.toml": PYPROJECT + BUILT, "own.py": ""}, tmp_path / "own")
    for step in ("init", "add .", "commit -m first", "update-server-info"):
        git("-C", tmp_path / "own", *step.split())

    def answer(request):
        if request.headers.get("Authorization") != f"Basic {b64encode(b'git:' + TOKEN).decode()}":
            return 401, {"WWW-Authenticate": "Basic"}, b""
        path = tmp_path / "own/.git" / request.path.partition("?")[0].removeprefix("/lab/own/")
        return (200, {}, path.read_bytes()) if path.is_file() else (404, {}, b"")

    return serve(answer)


@pytest.mark.parametrize("file", ["requirements.txt", "pyproject.toml"])
def test_a_private_git_dependency_gets_a_token_from_a_variable(
    ready, private_repository, monkeypatch, file
):
    monkeypatch.setenv("GIT_TOKEN", TOKEN.decode())
    url, options = private_repository, ["--env", "GIT_TOKEN"]
    if file == "requirements.txt":
        write({file: f"own @ git+{url.replace('//', '//git:${GIT_TOKEN}@')}/lab/own"})
    else:
        job = PYPROJECT.replace("own", "job")
        write({file: f"{job}dependencies = ['own @ git+{url}/lab/own']"})
        with_token = url.replace("//", f"//git:{TOKEN.decode()}@")
        options += ["--env=GIT_CONFIG_COUNT=1", f"--env=GIT_CONFIG_VALUE_0={url}/"]
        options += [f"--env=GIT_CONFIG_KEY_0=url.{with_token}/.insteadOf"]
    source = f"import own; print('ready', flush=True)\n{wait_for('../go')}"
    process, _ = start_job(source, *options, "--restartable", "--report", "../report.json")
    strike(ready, "pod-lost")
    write({"../go": ""})
    errors = process.communicate()[1]
    assert (process.returncode, "Warning" in errors, "so pip" in errors) == (0, False, False), (
        errors
    )
    stored = (path for path in Path("..").glob("[sh][to]*/**/*") if path.is_file())
    assert [p for p in (*stored, Path("../report.json")) if TOKEN in p.read_bytes()] == []


def test_the_uv_that_planned_installs_and_is_the_jobs(cloud):
    cloud(images=(ImageSpec(torch="2.8.0+cu128", old_uv=True),))
    write({"requirements.txt": "a"})
    assert succeeds(podguard("run", "--setup=", "--", "uv", "--version")).stdout == "uv 0.9.0\n"
    assert metadata.version("uv") in succeeds(podguard("run", "--", "uv", "--version")).stdout


def test_a_project_that_takes_its_version_from_git(ready):
    build = "[build-system]\nrequires = ['setuptools', 'setuptools-scm']\n[tool.setuptools_scm]\n"
    write(
        {
            "pyproject.toml": f"[project]\nname = 'own'\ndynamic = ['version']\n{build}",
            "src/own.py": "",
        }
    )
    for step in ("init", "add .", "commit -m first", "tag v1.2.3"):
        git(*step.split())
    done = run_job("import own, importlib.metadata as m; print(m.version('own'))")
    assert succeeds(done).stdout == "1.2.3\n"


def test_a_lock_file_with_an_extra_keeps_the_images_torch_if_that_is_the_locked_one(
    ready, index, monkeypatch
):
    index.add_torch("2.8.0", "cu128", WITH_BLACKWELL)
    index.add("linter")
    lists = "dependencies = ['torch']\noptional-dependencies.more = ['a']\n"
    write({"pyproject.toml": f"{PYPROJECT}{lists}[dependency-groups]\ndev = ['linter']"})
    lock(index)
    index.requests.clear()
    image = f"127.0.0.1:{ready.server_port}/pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime"
    done = run_job(f"import linter\n{SHOWS_A}\n{SHOWS_TORCH}", "--extra", "more", "--image", image)
    assert succeeds(done).stdout == "1.0\n2.8.0+cu128 2.0\n"
    assert not [name for name in index.downloads() if name.startswith("torch")]


def lock(index):
    uv = Path(sys.executable).with_name("uv")
    succeeds(run(uv, "lock", "--python", sys.executable, "--default-index", index.url))


@pytest.mark.parametrize("command", [["tool/job.py"], ["--", "python", "tool/job.py"]])
def test_a_member_of_a_workspace_gets_the_locked_versions(ready, index, command):
    member = "[project]\nname = 'tool'\nversion = '1'\ndependencies = ['a']"
    top = f"{PYPROJECT}[tool.uv.workspace]\nmembers = ['tool']"
    write({"pyproject.toml": top, "tool/pyproject.toml": member, "tool/job.py": SHOWS_A})
    lock(index)
    index.add("a", "2.0")
    assert succeeds(podguard("run", *command)).stdout == "1.0\n"


@pytest.mark.parametrize("is_locked", [True, False])
def test_pip_and_uv_reach_the_jobs_python_after_the_setup(ready, index, is_locked):
    write({"pyproject.toml": f"{PYPROJECT}dependencies = ['a']"})
    index.add("b"), index.add("c")
    if is_locked:
        lock(index)
    after = f"pip install -q b && uv pip install -q -i {index.url} c"
    assert succeeds(run_job(f"import b, c; {SHOWS_A}", "--after-setup", after)).stdout == "1.0\n"


def test_a_project_that_cannot_be_built_gets_its_dependencies(ready):
    build = "dependencies = ['a']\n[build-system]\nrequires = ['setuptools']"
    write({"pyproject.toml": PYPROJECT + build, "models/m.py": "", "configs/c.py": ""})
    done = succeeds(run_job(SHOWS_A))
    assert (done.stdout, "only its dependencies" in done.stderr) == ("1.0\n", True)


def test_the_images_python_is_tried_if_the_one_asked_for_cannot_be_had(ready):
    write({"pyproject.toml": PYPROJECT.replace(">=3.11", "==3.9.*") + "dependencies = ['a']"})
    options = ("--env", "UV_PYTHON_DOWNLOADS=never", "--env", "UV_PYTHON_SEARCH_PATH=/none")
    done = succeeds(run_job(SHOWS_A, *options))
    assert (done.stdout, "3.9 cannot be had" in done.stderr) == ("1.0\n", True)


def test_a_package_without_a_wheel_for_the_images_python_gets_another(ready, index, tmp_path):
    index.add("new", tag="cp314-cp314-manylinux_2_17_x86_64")
    write({"requirements.txt": "new"})
    pythons = tmp_path / "pythons"
    pythons.mkdir()
    (pythons / "python3.14").symlink_to(parts.part("python-newest/bin/python3.14"))
    source = "import new, sys; print(sys.version_info[:2])"
    done = run_job(source, "--env", f"UV_PYTHON_SEARCH_PATH={pythons}")
    assert succeeds(done).stdout == "(3, 14)\n"


def test_pip_installs_where_uv_does_not_work(ready):
    write({"requirements.txt": "a"})
    done = succeeds(run_job(SHOWS_A, "--env", "UV_NO_CONFIG=maybe"))
    assert done.stdout.endswith("1.0\n")
    assert ("so pip" in done.stderr, done.report["installed"]) == (True, {"a": "1.0"})


def test_a_package_that_fails_to_build_fails_the_setup_once(ready, index):
    index.add_source_release("broken", "1.0", {"setup.py": "raise SystemExit('no compiler')"})
    write({"requirements.txt": "broken"})
    done = run_job("")
    assert (done.returncode, len(done.report["attempts"])) == (84, 1)
    assert "no compiler" in done.stderr


def notebook(*sources):
    cell = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [{**cell, "source": source} for source in sources]
    return json.dumps({"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4})


@pytest.mark.parametrize(("last_cell", "exit_code"), [("", 0), ("1 / 0", 1)])
def test_a_notebook_runs_and_comes_home_with_its_outputs(ready, last_cell, exit_code):
    cells = ("%pip install -q a", SHOWS_A, "open('model.pt', 'w').write('w')", last_cell)
    write({"lab/train.ipynb": "\ufeff" + notebook(*cells)})
    done = podguard("run", "lab/train.ipynb", "--collect", "lab/model.pt")
    assert done.returncode == exit_code, done.stderr
    files = results()
    assert set(files) == {"lab/model.pt", "lab/train.executed.ipynb"}
    assert json.loads(files["lab/train.executed.ipynb"])["cells"][1 + 2 * exit_code]["outputs"]


@pytest.mark.parametrize(
    "image", ["pytorch/pytorch:2.4.1-cuda12.4-cudnn9-runtime", "example/job:1"]
)
def test_torch_auto_finishes_on_the_only_gpu_with_one_pod(cloud, index, image):
    simulator = cloud(gpus=(GpuSpec(RTX_5090, 1),), images=(OLD_TORCH,))
    index.add_torch("2.9.1", "cu128", WITH_BLACKWELL)
    image = f"127.0.0.1:{simulator.server_port}/{image}"
    done = succeeds(run_job(SHOWS_TORCH, "--torch", "auto", "--image", image))
    assert (done.stdout, len(simulator.world.pods)) == ("2.9.1+cu128 2.0\n", 1)
    assert done.report["installed"] == {"torch": "2.9.1"}


def test_torch_auto_takes_another_variant_of_a_pinned_version(cloud, index):
    cloud(gpus=(GpuSpec(RTX_5090, 1),), images=(OLD_TORCH,))
    index.add_torch("2.7.0", "cu126", OLD_TORCH.targets)
    index.add_torch("2.7.0+cu128", "cu128", WITH_BLACKWELL)
    write({"requirements.txt": "torch==2.7.0\na"})
    done = succeeds(run_job(f"{SHOWS_A}\n{SHOWS_TORCH}", "--torch", "auto"))
    assert done.stdout == "1.0\n2.7.0+cu128 2.0\n"
    assert {name for name in index.downloads() if "+" in name} == {
        "torch-2.7.0+cu128-py3-none-any.whl"
    }


def test_torch_auto_changes_nothing_on_a_pod_that_needs_no_change(cloud, index):
    simulator = cloud(gpus=(GpuSpec(RTX_5090, 0.3), GpuSpec(A40, 0.4)), images=(OLD_TORCH,))
    index.add_torch("2.9.1", "cu128", WITH_BLACKWELL)
    source = f"{SHOWS_TORCH}\nimport time; time.sleep(600 * ('2.9' in torch.__version__))"
    write({"job.py": source})
    process = start("job.py", "--torch", "auto", "--restartable", "--report", "../report.json")
    assert process.stdout.readline() == "2.9.1+cu128 2.0\n", process.communicate()
    with simulator.world.lock:  # only now, since a lost pod takes its unread output with it
        simulator.world.strike("pod-lost", only_pod(simulator))
    output, errors = process.communicate()
    assert (process.returncode, output) == (0, "2.4.1+cu124 2.0\n"), errors
    assert json.loads(Path("../report.json").read_text())["installed"] == {}
