"""What later releases must keep: JSON, the Python API, stored state, and the README's commands."""

import json
import os
import re
import shutil
import sqlite3
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

import podguard as package
from podguard.images import known_builds
from podguard.images.image import Image
from podguard.model.outcome import _EXIT_CODES as EXIT_CODES
from podguard.model.outcome import Outcome
from podguard.model.store import Store
from podguard.providers.sim import scenario
from podguard.service.schedules.schedule import Schedules
from podguard.system import documents
from podguard_entrypoint.errors import UsageError
from tests.support import ROOT, run, write
from tests.support.machines import card, environment, torch_files
from tests.support.old_formats import in_version_4
from tests.support.rentals import podguard, podguard_json
from tests.support.schemas import conforms

STORED = Path(__file__).with_name("stored")
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
SHOWN = [
    example
    for page in ("README.md", "docs/first-run.md")
    for example in re.findall(r"```console\n\$ (.+?)\n(.+?)```", (ROOT / page).read_text(), re.S)
]


def values_in(document, path=()):
    if not isinstance(document, dict | list):
        return {(path, round(document, 4) if isinstance(document, float) else document)}
    items = document.items() if isinstance(document, dict) else enumerate(document)
    return set().union(*(values_in(value, (*path, key)) for key, value in items))


def test_every_command_keeps_to_its_schema(cloud):
    cloud()
    write({"log": "no kernel image is available", "job.py": ""})
    write({"long.py": "import time; time.sleep(4)"})
    python = environment("env", torch_files())
    commands = {
        "verdict": [f"check --static --python {python}", "inspect sm_80 --gpu t4", "explain log"],
        "run": ["run job.py", "run long.py"],
        "overview": ["inspect torch==2.4.1"],
        "recommendation": ["recommend --gpu t4", "recommend --gpu gfx803"],
        "offers": ["gpus", "run job.py --dry-run"],
        "lists": [
            "ps --all",
            "ps --since 1h",
            "cancel --all",
            "sweep",
            "schedule add a --cron @daily job.py",
            "schedule tick",
            "schedule list",
        ],
    }
    for name, lines in commands.items():
        for line in lines:
            document = podguard_json(*line.split(), env=card())
            assert conforms(name, document), (line, document)
            assert not conforms(name, {"schema": 1})


def test_check_from_python(monkeypatch):
    for name, value in card(120).items():
        monkeypatch.setenv(name, value)
    report = package.check(python=environment("env", torch_files()), static=True)
    assert (report.verdict, report.blame, report.exit_code) == ("fail", "gpu", 80)
    assert conforms("verdict", report.to_json())
    assert package.__all__ == ["PodguardError", "RunHandle", "check", "get_run", "launch"]
    with pytest.raises(ValueError, match="absent"):
        package.check(python="/absent")


@pytest.mark.parametrize(("command", "answer"), SHOWN, ids=[command for command, _ in SHOWN])
def test_the_manuals_commands_print_what_it_shows(command, answer):
    shutil.copy(ROOT / "examples/train.py", ".")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    printed = run("sh", "-c", command, env={"PATH": path}).stdout
    assert printed.replace(os.getcwd(), "~/first-run").strip() == answer.strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", (page.parent / target).read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_manual_gives_every_outcome_its_exit_code():
    table = (ROOT / "docs/exit-codes-and-json.md").read_text().partition("`outcome` of a run")[2]
    rows = re.findall(r"^\| (`.+) \| (.+) \|$", table, re.M)
    exits = {name: codes for names, codes in rows for name in re.findall(r"`(.+?)`", names)}
    assert set(exits) == {"running", *Outcome}
    for outcome, code in EXIT_CODES.items():
        assert str(code) in re.findall(r"\d+", exits[outcome]), outcome


def test_the_manual_lists_every_fault_of_the_simulator():
    kinds = scenario.HOST_FAULTS + scenario.API_FAULTS + scenario.PROXY_FAULTS + scenario.POD_FAULTS
    page = (ROOT / "docs/simulator.md").read_text()
    assert [kind for kind in kinds if f"`{kind}`" not in page] == []
    assert scenario.parse((ROOT / "examples/outbid.toml").read_text()).provider == "vast"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("gpus = 3", "expected a list, not 3, at gpus"),
        ("gpus = [3]", "expected a table, not 3, at gpus[0]"),
        ("gpu = []", "there is no key 'gpu' (only provider,"),
        ("gpus = [{id = 'X', price = 1}]", "there is no GPU id 'X'"),
        ("gpus = [{id = 'X', price = '1'}]", "expected a number, not '1', at gpus[0].price"),
        ("images = [{env = 'A=1'}]", "expected a list, not 'A=1', at images[0].env"),
        ("faults = [{}]", "a value is missing at faults[0].kind"),
        ("=", "not valid TOML"),
    ],
)
def test_a_bad_scenario_is_named(text, words):
    with pytest.raises(UsageError, match=rf"^mine\.toml: {re.escape(words)}"):
        scenario.parse(text, "mine.toml")


@dataclass
class Running:
    since: float


@dataclass
class Exited:
    code: int


@dataclass
class Record:
    job: Running | Exited
    size: int = 0


def test_a_record_opens_as_it_was_stored():
    for record in (Record(Exited(3), 50.5), Record(Running(1.5))):
        assert documents.loads(Record, documents.dumps(record)) == record


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("run --boo", "plain,--boot-timeout"), ("run tr", "file,tr"), ("run --env-file .", "file,.")],
)
def test_shell_completion(typed, offered):
    line = {"COMP_WORDS": f"podguard {typed}", "COMP_CWORD": str(len(typed.split()))}
    assert podguard(env={"_PODGUARD_COMPLETE": "bash_complete", **line}).stdout == f"{offered}\n"


def in_format_1(run):
    """Return a finished run's document, with each value under its key of the first release."""
    document = in_version_4(run)
    for old, attempt in zip(document["attempts"], run.attempts, strict=True):
        lease, meter = attempt.lease, SimpleNamespace(**old["lease"]["meter"])
        old |= old.pop("lease") | {
            "phase": {"gone": "done"}[attempt.phase],
            "pod": lease.pod_id,
            "twin_until": lease.late_pod_until,
            "price": meter.price,
            "billing_since": meter.running_since,
            "billed_before": meter.earlier_seconds,
            "billed_until": meter.stopped_at,
            "job_started": attempt.job_started,
            "job_exit_code": attempt.job_exit_code,
            "collected": attempt.results == "home",
            "seen_unfinished": attempt.job.kind == "interrupted",
            "may_revive": attempt.starts_left > 0,
        }
    return document


def test_what_version_1_stored_still_opens():
    state = Path(os.environ["PODGUARD_HOME"])
    shutil.copytree(STORED / "1", state)
    for dump in state.glob("*.sql"):
        with closing(sqlite3.connect(dump.with_suffix(".db"))) as database:
            database.executescript(dump.read_text())
    with closing(sqlite3.connect(state / "runs.db")) as database:
        ((document,),) = database.execute("SELECT document FROM runs")
    (stored,) = Store().all()
    attempts = [(attempt.lease.offer.arch, attempt.blame) for attempt in stored.attempts]
    assert attempts == [("sm_120", "gpu"), ("sm_86", None)]
    assert values_in(json.loads(document)) <= values_in(json.loads(json.dumps(in_format_1(stored))))
    Store().save(stored)
    assert Store().all() == [stored]
    assert podguard("logs", stored.id).stdout == "hello\n"
    assert [(each.name, each.arguments[0]) for each in Schedules().all()] == [("nightly", "job.py")]
    assert known_builds.recall(stored.plan.software.image_key)[0].torch == "2.4.1+cu124"
    labels = {"podguard.build": (state / "label.json").read_text()}
    stamp = known_builds.read_label(
        Image("", "", {"Labels": labels}, (), ("base", "gate"), None, ())
    )
    assert (stamp.current, stamp.build.targets[-1]) == (True, "sm_90")


def test_a_store_from_a_newer_release_is_left_alone():
    Store()
    with closing(sqlite3.connect(Path(os.environ["PODGUARD_HOME"], "runs.db"))) as database:
        database.execute("PRAGMA user_version = 99")
    assert "newer podguard" in podguard("ps").stderr


def test_the_commands_for_windows_import_nothing_that_only_unix_has():
    modules = (
        "cli.check",
        "cli.inspect",
        "cli.recommend",
        "cli.explain",
        "cli.k8s",
        "images.layers",
    )
    block = "import sys; sys.modules.update(fcntl=None, termios=None, tty=None, pty=None)"
    imports = ", ".join(f"podguard.{name}" for name in modules)
    assert run(sys.executable, "-c", f"{block}; import {imports}").returncode == 0
