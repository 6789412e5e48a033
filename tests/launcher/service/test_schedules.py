"""Scheduled runs."""

import os
import plistlib
import re
import shlex
import shutil
import subprocess
import sys
import time
from datetime import datetime
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest
import torch

from podguard.cli import scheduled_runs
from podguard.model.outcome import Conclusion, Outcome
from podguard.model.request import Request
from podguard.model.run import RunState
from podguard.model.store import Store
from podguard.providers.sim.scenario import Fault, GpuSpec, HostSpec, ImageSpec
from podguard.providers.sim.world import ACCOUNT_KEY
from podguard.service.launch import unplanned
from podguard.service.schedules import schedulers as install
from podguard.service.schedules import slots
from podguard.service.schedules.schedule import Schedule, Schedules
from podguard.service.schedules.slots import tick
from podguard.supervisor.reports import post_report
from tests.support import GUARD, ROOT, eventually, parts, run, write
from tests.support.machines import card
from tests.support.plans import request_for
from tests.support.proxies import intercepting_proxy
from tests.support.rentals import (
    A40,
    BLACKWELL,
    PODGUARD,
    last_checkpoint,
    only_pod,
    podguard,
    podguard_json,
)

DAY = 86400


SUCCESS = Conclusion.of(Outcome.SUCCEEDED, "")


def ticks(cron, start, seconds, *, conclusion=SUCCESS, every=60, notify=None):
    """Tick through some time in New York, and return when runs started."""
    schedules, store, zone, started = Schedules(), Store(), ZoneInfo("America/New_York"), []
    begin = int(datetime.fromisoformat(start).replace(tzinfo=zone).timestamp())
    schedules.save(Schedule("job", cron, zone.key, ".", (), {}, begin, begin))

    def start_run(order):
        started.append(f"{datetime.fromtimestamp(now, zone):%d %H:%M}")
        made = unplanned(order.run_id, Request(notify=notify, schedule="job"))
        made.plan = order.apply_to(made.plan)
        if conclusion:
            made.state, made.conclusion, made.ended = RunState.ENDED, conclusion, now
        store.save(made)
        post_report(made, now)

    for now in range(begin, begin + seconds, every):
        list(tick(schedules, store, now, start_run))
    return started


def make_due(name, by=2 * DAY):
    schedules = Schedules()
    schedule = next(each for each in schedules.all() if each.name == name)
    schedule.handled_until -= by
    schedules.save(schedule)


def last_run():
    def if_ended():
        report = podguard_json("schedule", "list")["schedules"][0]["last"]
        return report if report["exit_code"] is not None else None

    return eventually(if_ended, 200)


def test_a_scheduled_notebook_is_collected_beside_what_collect_names(cloud, index, monkeypatch):
    cloud(), index.add("papermill"), index.add("ipykernel")
    write({"n.ipynb": '{"cells": []}'})
    monkeypatch.setattr("podguard.supervisor.ownership.start_supervisor", lambda _: None)
    request = request_for(["n.ipynb", "--collect", "model"])
    schedules, store = Schedules(), Store()
    schedules.save(Schedule("job", "@daily", "UTC", ".", (), {}, 0, 0))
    list(tick(schedules, store, time.time(), partial(slots.start, request=request, store=store)))
    assert store.all()[0].plan.results.collect == ("model", "n.executed.ipynb")


def test_a_slot_runs_once_across_daylight_saving_changes():
    assert ticks("30 1 * * *", "2026-10-31", 3 * DAY) == ["31 01:30", "01 01:30", "02 01:30"]
    assert ticks("30 2 * * *", "2026-03-07", 3 * DAY) == ["07 02:30", "08 03:00", "09 02:30"]


def test_a_tick_in_the_repeated_hour_does_not_run_the_slot_again():
    assert ticks("30 1 * * *", "2026-11-01", DAY // 4, every=2 * 3600 + 600) == ["01 01:10"]


def test_missed_slots_collapse_into_one():
    assert ticks("@hourly", "2026-06-01", DAY + 1, every=DAY) == ["02 00:00"]


def test_a_slot_that_overlaps_a_running_one_is_skipped():
    assert ticks("@hourly", "2026-06-01", DAY // 4, conclusion=None) == ["01 01:00"]


@pytest.mark.parametrize(
    ("outcome", "exit_code", "retries"),
    [("no-pod", 85, ["01 03:05", "01 03:20", "01 04:05"]), ("failed", 85, []), ("refused", 87, [])],
)
def test_a_slot_is_retried_only_when_that_could_help(outcome, exit_code, retries):
    conclusion = Conclusion(Outcome(outcome), exit_code, "")
    started = ticks("0 3 * * *", "2026-06-01", DAY // 2, conclusion=conclusion)
    assert started == ["01 03:00", *retries]


@pytest.mark.parametrize(("cron", "runs", "posts"), [("0 3 * * *", 4, 1), ("@hourly", 15, 5)])
def test_the_last_try_of_each_slot_is_posted(webhook, cron, runs, posts):
    failure = Conclusion.of(Outcome.NO_POD, "")
    started = ticks(cron, "2026-06-01", DAY // 4, conclusion=failure, notify=webhook[0])
    assert (len(started), len(webhook[1])) == (runs, posts)


@pytest.mark.slow
def test_a_retry_goes_on_from_the_checkpoint_of_the_try_before(cloud):
    simulator = cloud()
    source = """if 1:
        import os, sys, time
        if os.path.exists("state"): sys.exit(print(os.readlink("state/latest")))
        os.mkdir("state"), os.symlink("step", "state/latest"), open("state/step", "w").close()
        time.sleep(600)"""
    write({"job.py": source})
    os.symlink("loop", "loop")
    arguments = ("job.py", "--checkpoint-dir", "state", "--max-attempts", "1")
    podguard("schedule", "add", "job", "--cron", "0 0 29 2 *", "--", *arguments)
    make_due("job", 8 * 366 * DAY)
    first = podguard_json("schedule", "tick")["slots"][0]["run"]
    eventually(lambda: last_checkpoint(Store().find(first)))
    with simulator.world.lock:
        simulator.world.delete(only_pod(simulator), "fault")
    assert last_run()["outcome"] == "no-pod"
    start = partial(scheduled_runs.start, store=Store())
    (retry,) = tick(Schedules(), Store(), time.time() + 301, start)
    assert podguard("logs", "-f", retry.run).stdout == "step\n"


@pytest.mark.parametrize("defect", ["1 / 0", "os._exit(9)"])
def test_a_defect_in_one_schedule_is_reported_and_holds_up_no_other(monkeypatch, defect):
    patch = (
        f"import os; from podguard.service import launch as l; l.quote_for = lambda *_: {defect}"
    )
    write({"../defective/sitecustomize.py": patch})
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("../defective"))
    schedules, store = Schedules(), Store()
    for name in ("a", "b"):
        schedules.save(Schedule(name, "@daily", "UTC", ".", ("job.py",), {}, 0, 0))
    slots = tick(schedules, store, time.time(), partial(scheduled_runs.start, store=store))
    assert [store.find(slot.run).conclusion.outcome for slot in slots] == ["error", "error"]


@pytest.mark.slow
def test_a_scheduled_spot_job_ends_with_the_weights_of_an_uninterrupted_run(cloud, webhook):
    gpus = (
        GpuSpec(BLACKWELL, 0.2),
        GpuSpec("NVIDIA L4", 0.3, hosts=(HostSpec(fault="ecc"),)),
        GpuSpec(A40, 0.4),
    )
    faults = tuple(Fault("outbid", when=f"epoch {epoch}:", delay=0.2) for epoch in (2, 4, 6))
    simulator = cloud(
        provider="vast", gpus=gpus, images=(ImageSpec(torch="2.4.1+cu124"),), faults=faults
    )
    shutil.copy(ROOT / "examples/train.py", ".")
    arguments = shlex.split("train.py --spot --checkpoint-dir checkpoints --budget 3 -- --pause 1")
    added = podguard(
        "schedule", "add", "nightly", "--cron", "@daily", "--notify", webhook[0], "--", *arguments
    )
    assert "at most $3.00" in added.stdout, added.stderr
    make_due("nightly")
    for process in [subprocess.Popen([*PODGUARD, "schedule", "tick"], cwd="/") for _ in range(2)]:
        assert process.wait() == 0

    (report,) = eventually(lambda: webhook[1], 500)
    assert [(attempt["reason"], attempt["blame"]) for attempt in report["attempts"]] == [
        ("rejected", "gpu"),
        ("rejected", "host"),
        *[("outbid", None)] * 3,
        ("finished", None),
    ]
    assert all(attempt["cost_usd"] > 0 for attempt in report["attempts"])
    assert (len(simulator.world.pods), last_run()["id"]) == (6, report["id"])
    assert podguard("logs", report["id"]).stdout.count("resuming after") == 3
    run(sys.executable, "train.py", env=card())
    plain, resumed = (
        torch.load(Path(f, "checkpoints/model.pt"))["model"] for f in (".", report["results"])
    )
    assert all(torch.equal(plain[name], resumed[name]) for name in plain)


@pytest.mark.slow
def test_the_cron_line_works_in_an_empty_environment_and_an_expired_key_is_reported(cloud, webhook):
    simulator = cloud()
    write({".runpod/config.toml": f'apikey = "{ACCOUNT_KEY}"'}, Path.home())
    podguard(
        "schedule", "add", "job", "--cron", "0 3 * * *", "--", "--notify", webhook[0], "--", "true"
    )
    stored = b"".join(path.read_bytes() for path in Path("../state").glob("*.db*"))
    assert ACCOUNT_KEY.encode() not in stored
    line = podguard("schedule", "install", "--scheduler", "cron", "--dry-run").stdout
    for outcome, faults in [("succeeded", []), ("refused", [Fault("expired-key", times=99)])]:
        simulator.world.faults = faults
        make_due("job")
        command = ["/bin/sh", "-c", line.split(" ", 5)[5]]
        subprocess.run(command, env={"PYTHONPATH": str(GUARD)}, cwd="/", check=True)
        post = eventually(lambda: webhook[1]).pop()
        assert post["outcome"] == outcome
        assert outcome in post["text"]
        assert post["content"] == post["text"]
    assert podguard("schedule", "remove", "job").returncode == 0
    assert podguard_json("schedule", "list")["schedules"] == []


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
@pytest.mark.slow
def test_a_schedule_keeps_the_proxy_and_the_private_ca_that_it_was_added_with(
    cloud, webhook, tmp_path, variable
):
    routes = {"api.invalid": cloud().url, "hooks.invalid": webhook[0]}
    write({".runpod/config.toml": f'apikey = "{ACCOUNT_KEY}"'}, Path.home())
    job = ("--", "--notify", "https://hooks.invalid/", "--", "true")
    with intercepting_proxy(tmp_path, routes) as (address, certificate):
        env = {"RUNPOD_API_BASE_URL": "https://api.invalid", "HTTPS_PROXY": address}
        assert "CERTIFICATE_VERIFY_FAILED" in podguard("gpus", env=env).stderr
        env[variable] = certificate
        added = podguard("schedule", "add", "job", "--cron", "0 3 * * *", *job, env=env)
        assert added.returncode == 0, added.stderr
        make_due("job")
        assert podguard("schedule", "tick").returncode == 0
        assert eventually(lambda: webhook[1])[0]["outcome"] == "succeeded"


def test_the_systemd_units_are_valid(monkeypatch, tmp_path):
    monkeypatch.setenv("PODGUARD_HOME", str(tmp_path / 'odd "100%" name'))
    files = install.describe("systemd").files
    write({path.name: content for path, content in files.items()})
    done = run(parts.program("systemd-analyze"), "verify", *(f"./{path.name}" for path in files))
    assert done.returncode == 0
    assert [line for line in done.stderr.splitlines() if "podguard" in line] == []


def test_launchd_lets_supervisors_outlive_the_tick():
    (content,) = install.describe("launchd").files.values()
    assert plistlib.loads(content.encode())["AbandonProcessGroup"] is True


def test_installing_twice_keeps_the_crontab_and_adds_one_line(monkeypatch):
    write(
        {
            "bin/crontab": '#!/bin/sh\nif [ "$1" = -l ]; then cat table; else cat >table; fi',
            "table": "@daily mine\n",
        }
    )
    Path("bin/crontab").chmod(0o755)
    path = {"PATH": f"{Path('bin').absolute()}:/bin"}
    for _ in range(2):
        podguard("schedule", "install", "--scheduler", "cron", env=path)
    assert re.fullmatch(r"@daily mine\n\* .* schedule tick .*\n", Path("table").read_text())


@pytest.mark.parametrize(
    "arguments",
    [
        ["job", "--cron", "61 * * * *", "--", "job.py"],
        ["job", "--cron", "0 0 30 2 *", "--", "job.py"],
        ["job", "--cron", "@daily", "--timezone", "Mars/Olympus", "--", "job.py"],
        ["job", "--cron", "@daily", "--", "absent.py"],
        ["job", "--cron", "@daily", "--", "job.py", "--env", "PATH"],
        ["job", "--cron", "@daily", "--", "job.py", "--env", f"K={ACCOUNT_KEY}"],
        ["job", "--cron", "@daily", "--", "job.py", "--env", "HF_TOKEN=hf_mine"],
        ["a/b", "--cron", "@daily", "--", "job.py"],
    ],
)
def test_a_bad_schedule_is_not_stored(cloud, arguments):
    cloud()
    write({"job.py": ""})
    done = podguard("schedule", "add", *arguments)
    assert (done.returncode, done.stderr.count("\n"), Schedules().all()) == (2, 1, []), done.stderr


def test_variables_come_from_files_that_are_not_stored(cloud):
    cloud()
    write({"job.py": "", "podguard.toml": 'env = { MODE = "dry" }', "../vars": "HF_TOKEN=hf_mine"})
    add = ("schedule", "add", "job", "--cron", "@daily", "--", "job.py")
    assert "--env-file" in podguard(*add, env={"PODGUARD_ENV": "HF_TOKEN=hf_mine"}).stderr
    done = podguard(*add, "--env-file", "../vars", "--env", "SIZE=small")
    assert (done.returncode, "--env are stored as plain text" in done.stderr) == (0, True)
    assert not [path for path in Path("../state").glob("*.db*") if b"hf_mine" in path.read_bytes()]


@pytest.mark.parametrize("proxy", ["http://me:hunter2@127.0.0.1:9", "me:hunter2@127.0.0.1:9"])
def test_a_proxys_password_is_said_to_be_stored_and_goes_with_its_schedule(cloud, proxy):
    cloud()
    env = {"HTTPS_PROXY": proxy, "HTTP_PROXY": "http://127.0.0.1:9"}
    done = podguard("schedule", "add", "job", "--cron", "@daily", "--", "--", "true", env=env)
    assert re.findall(r"password in (\w+) is stored", done.stderr) == ["HTTPS_PROXY"]
    assert "hunter2" not in done.stderr
    podguard("schedule", "remove", "job")
    assert not [path for path in Path("../state").glob("*.db*") if b"hunter2" in path.read_bytes()]


@pytest.mark.parametrize(
    ("system", "folder", "warns"),
    [("darwin", "Documents/a", True), ("darwin", "Documents2", False), ("linux", "Desktop", False)],
)
def test_a_folder_that_launchd_may_not_read_is_pointed_out(
    cloud, monkeypatch, system, folder, warns
):
    cloud()
    monkeypatch.setattr(install, "sys", SimpleNamespace(platform=system, executable="python"))
    new = Schedule("job", "@daily", "UTC", str(Path.home() / folder), ("--", "true"), {}, 0, 0)
    assert ("launchd" in " ".join(scheduled_runs.check(new, Store()).warnings)) == warns
