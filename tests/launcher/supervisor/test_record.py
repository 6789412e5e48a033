"""What made a result lies among the results."""

import json
import os
import platform
import shutil
from pathlib import Path

import pytest

from podguard.providers.sim.world import ACCOUNT_KEY
from tests.support import git, run, schemas, write
from tests.support.rentals import run_job

pytestmark = pytest.mark.slow

INSTALLS = """\
import os, sysconfig
os.mkdir(sysconfig.get_path("purelib") + "/Late_Comer-1.5.dist-info")
print("loss 0.5")
"""


def commit(files):
    write(files)
    git("init", "-q", "-b", "trunk"), git("add", "-f", "."), git("commit", "-qm", "Start")


def record_of(done):
    assert done.returncode == 0, done.stderr
    return Path(done.report["results"], ".podguard")


def provenance_in(record):
    report = json.loads((record / "report.json").read_text())
    assert schemas.conforms("run", report)
    return report["provenance"]


def test_the_results_have_the_report_the_output_and_the_software(cloud):
    cloud()
    record = record_of(run_job(INSTALLS, "--timeout", "1h", "--env", "A=private", "--", "--lr"))
    assert (record / "attempt-1/output.log").read_text() == "loss 0.5\n"
    report, provenance = json.loads((record / "report.json").read_text()), provenance_in(record)
    assert (report["outcome"], report["command"]) == ("succeeded", ["python", "job.py", "--lr"])
    assert (provenance["options"]["timeout"], provenance["git"]) == (3600, None)
    assert provenance["image"] == os.environ["PODGUARD_IMAGE"]
    assert provenance["python"] == platform.python_version()
    assert provenance["packages"]["late-comer"] == "1.5"
    assert "private" not in json.dumps(report)


@pytest.mark.parametrize("folder", [".", "inner"])
def test_the_commit_and_the_patch_give_the_project_that_ran(cloud, folder):
    cloud()
    commit({f"{folder}/{name}": "first\n" for name in ("edited", "staged", "deleted", "job.py")})
    git("config", "diff.noprefix", "true"), git("config", "color.diff", "always")
    top = Path.cwd()
    os.chdir(folder)
    write(
        {"edited": "caf\xe9\r\n".encode("latin-1"), "staged": "2", "n w/*": b"\0\1", "job.py": ""}
    )
    git("add", "staged"), os.unlink("deleted")
    status = git("status", "--short")
    record = record_of(run_job("", "--output", top.parent / "outputs"))
    Path("../report.json").unlink()
    assert git("status", "--short") == status
    facts = provenance_in(record)["git"]
    assert (facts["branch"], facts["patch_is_whole"]) == ("trunk", True)
    git("clone", "-q", top, clone := top.parent / "clone")
    git("-C", clone, "checkout", "-q", facts["commit"])
    git("-C", clone, "apply", "--whitespace=nowarn", record / facts["patch"])
    assert facts["deleted"] == ["deleted"]
    (clone / folder / "deleted").unlink()
    assert run("diff", "-r", "-x", ".git", top, clone).stdout == ""


def test_the_patch_holds_no_secret(cloud, monkeypatch):
    cloud()
    monkeypatch.setenv("MY_TOKEN", "hunter2-of-a-variable")
    commit({"a.py": f"key = '{ACCOUNT_KEY}'\n", "removed.csv": "hunter2", "b.py": ""})
    os.unlink("removed.csv")
    write({"a.py": "", ".env": "A=hunter2", "b.py": "hunter2-of-a-variable", "c.py": "harmless"})
    record = record_of(run_job("", "--include", ".env"))
    patch = (record / "changes.patch").read_text()
    assert "harmless" in patch
    assert "hunter2" not in patch
    assert ACCOUNT_KEY not in patch
    assert not provenance_in(record)["git"]["patch_is_whole"]


def test_each_job_of_a_batch_has_its_record(cloud):
    cloud()
    commit({"a": ""})
    run_job("import sys; print(sys.argv[1])", "--each", "n=x,y", "--", "{n}")
    records = sorted(Path("outputs").glob("*/.podguard"))
    assert [(each / "attempt-1/output.log").read_text() for each in records] == ["x\n", "y\n"]
    assert all(provenance_in(each)["git"]["uncommitted"] == ["job.py"] for each in records)
    assert all((each / "changes.patch").exists() for each in records)


def test_a_bucket_gets_the_same_record(cloud, bucket):
    cloud()
    commit({"a": ""})
    at_home = record_of(run_job(INSTALLS))
    expected = provenance_in(at_home), (at_home / "changes.patch").read_bytes()
    shutil.rmtree("outputs")
    run_id = run_job(INSTALLS, "--output", bucket.url).report["id"]
    files = {n: bucket.read(f"{run_id}/.podguard/{n}") for n in ("report.json", "changes.patch")}
    provenance = json.loads(files["report.json"])["provenance"]
    del provenance["options"]["output"]
    assert (provenance, files["changes.patch"]) == expected
    assert not list(Path().glob("outputs/*"))
