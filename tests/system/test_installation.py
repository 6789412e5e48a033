"""The wheel and the git URL, each installed outside the checkout."""

import json
import shutil
import site
import subprocess
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from tests.support import GUARD, ROOT, run, write

pytestmark = pytest.mark.slow


def base_install():
    names, wanted = {}, ["podguard"]
    while wanted:
        distribution = metadata.distribution(wanted.pop())
        names[canonicalize_name(distribution.name)] = distribution
        needs = map(Requirement, distribution.requires or ())
        wanted += [r.name for r in needs if not r.marker or r.marker.evaluate({"extra": ""})]
    return names


def test_the_base_install_is_small_beside_the_uv_program():
    distributions = base_install()
    files = [path.locate() for each in distributions.values() for path in each.files]
    ours = [path for name in ("entrypoint", "launcher") for path in (ROOT / name).rglob("*")]
    files = [path for path in files if path.name != "uv"]
    assert len(distributions) <= 30
    assert sum(path.stat().st_size for path in files + ours if path.is_file()) <= 65e6


@pytest.mark.heavy
def test_the_base_install_has_all_that_buckets_need(cloud, bucket, tmp_path):
    cloud()
    venv.create(tmp_path / "env", symlinks=True)
    packages = next(tmp_path.glob("env/lib/*/site-packages"))
    for distribution in base_install().values():
        for top in {path.parts[0] for path in distribution.files} - {"..", "__pycache__"}:
            (packages / top).symlink_to(distribution.locate_file(top))
    (tmp_path / "env/bin/uv").symlink_to(find_uv_bin())
    python = tmp_path / "env/bin/python"
    bucket.write({"in": "1"})
    write({"job.py": "open('out', 'w').write(open('in').read())"})
    options = ("--input", f"in={bucket.url}/in", "--output", bucket.url, "--json")
    done = run(python, "-m", "podguard", "run", "job.py", *options)
    assert done.returncode == 0, done.stderr
    assert bucket.results(json.loads(done.stdout)["id"]) == {"out": b"1"}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_a_job(source, tmp_path, monkeypatch):
    """Dependencies come from the development environment, since tests reach no index."""
    copy = tmp_path / "copy"
    for name in ("entrypoint", "launcher"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    monkeypatch.setenv("PYTHONPATH", str(GUARD))
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    write(
        {"dependencies.pth": site.getsitepackages()[0]},
        next(tmp_path.glob("env/lib/*/site-packages")),
    )
    pip = (python, "-m", "pip", "--quiet")
    offline = ("--no-deps", "--no-index", "--no-build-isolation")
    if source == "wheel":
        run(*pip, "wheel", *offline, "-w", tmp_path, copy)
        (target,) = tmp_path.glob("*.whl")
    else:
        for step in (
            "init",
            "add .",
            "-c user.name=test -c user.email=test@example.invalid commit -m copy",
        ):
            subprocess.run(["git", *step.split()], cwd=copy, check=True, capture_output=True)
        target = f"git+{copy.as_uri()}"
    done = run(*pip, "install", "--ignore-installed", *offline, target)
    assert done.returncode == 0, done.stderr
    shutil.rmtree(copy)

    place = run(python, "-c", "import podguard; print(podguard.__file__)").stdout
    assert Path(place.strip()).with_name(".agents").joinpath("skills/podguard/SKILL.md").exists()
    assert place.startswith(str(tmp_path))
    write({"job.py": "open('result', 'w')", "../quick.toml": "boot_seconds = 0\nimages = [{}]"})
    env = {"PODGUARD_SIM_SCENARIO": "../quick.toml"}
    done = run(
        python.with_name("podguard"), "run", "job.py", "--provider", "sim", "--json", env=env
    )
    assert Path(json.loads(done.stdout)["results"], "result").exists(), done.stderr
    assert run(python.with_name("podguard-entrypoint"), "--version").returncode == 0
