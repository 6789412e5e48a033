"""`--allow`: a way past every finding."""

import re

import pytest

from podguard_entrypoint.gate.allowances import CHECKS
from podguard_entrypoint.gate.rules import smoke
from podguard_entrypoint.gate.tables import packages
from tests.support import ROOT, parts, run, write
from tests.support.machines import ENTRYPOINT, card, environment, gate, torch_files

RENTED = {"RUNPOD_POD_ID": "pod", "PODGUARD_ON_FAIL": "exit", "PODGUARD_STEP_TIMEOUT": "20s"}


def options_in(verdict):
    return " ".join(re.findall(r"(--allow \S+) makes it a warning", verdict.text)).split()


@pytest.mark.parametrize(
    ("files", "settings", "arguments"),
    [
        ({}, {"fault": "wrong-results"}, []),
        ({}, {"fault": "bad-memory"}, []),
        ({}, {"fault": "memory-taken"}, ["--static"]),
        ({}, {"fault": "unknown-error"}, []),
        ({}, {"fault": "power-brake"}, ["--strict"]),
        ({}, {}, ["--require", "absent"]),
        ({}, {}, ["--smoke", "exit 1"]),
        (torch_files(), {"sm": 120}, ["--static"]),
        (torch_files(), {"cuda": "11.8"}, ["--static"]),
    ],
    ids=str,
)
def test_the_option_that_a_rejection_prints_gets_past_it(files, settings, arguments):
    arguments = ["--python", environment("env", files), "--allow", "workspace", *arguments]
    env = {**card(**settings), **RENTED, "PODGUARD_ON_EXIT": "exit"}
    rejected = gate(*arguments, env=env)
    assert (rejected.json["verdict"], bool(options_in(rejected))) == ("fail", True), rejected
    done = run(*ENTRYPOINT, *arguments, *options_in(rejected), "--", "echo", "ran", env=env)
    assert (done.returncode, done.stdout) == (0, "ran\n"), done.stderr
    assert "warn  " in done.stderr


def test_what_is_allowed_hides_no_other_finding():
    env = {**card(fault="ecc"), "PODGUARD_ALLOW": "vram, HEALTH"}
    verdict = gate("--python", environment("env", {}), env=env)
    assert (verdict.exit_code, options_in(verdict)) == (82, ["--allow", "smoke.ptx"])


@pytest.mark.heavy
def test_the_kernels_after_an_allowed_one_still_run():
    env = card(errors={"mul": "CUDA error: unknown error"})
    verdict = gate("--python", parts.cuda_python(), "--allow", "smoke.elementwise", env=env)
    assert "smoke.large_matmul" in [finding["check"] for finding in verdict.with_status("pass")]


def test_an_unknown_name_is_refused_with_the_list():
    write({"ran": ""})
    done = run(*ENTRYPOINT, "--allow", "smoke", "--", "rm", "ran")
    assert (done.returncode, "'smoke'" in done.stderr) == (2, True)
    assert all(name in done.stderr for name in CHECKS)


def test_the_list_is_that_of_the_checks_which_the_gate_has():
    sources = (ROOT / "entrypoint/podguard_entrypoint/gate").rglob("*.py")
    text = "".join(path.read_text() for path in sources)
    named = re.findall(r'(?:Finding\(\s*|_fault\(\s*|_doubt\(\s*|check=|_CHECK = )"([\w.]+)"', text)
    steps = [*smoke._TITLES, *(each.name for each in packages.known() if each.has_a_step)]
    never_fail_or_no_check = {"smoke", "torch", "gate", "settings", "nodes"}  # or a node's absence
    assert {*named, *(f"smoke.{step}" for step in steps)} - never_fail_or_no_check == set(CHECKS)
