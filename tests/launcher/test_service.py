"""The service, called as a program other than the command line would call it."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from pathlib import Path

import pytest

from podguard.cli.run import request_of, run
from podguard.display.progress import OutputOnly
from podguard.records.store import Store
from podguard.runs.watching import Watcher
from podguard.service import launching
from podguard.service.requests import RunRequest
from podguard_entrypoint.errors import UsageError
from tests.support import write


def test_a_request_has_the_options_and_defaults_of_the_command_line():
    parsed = run.make_context("run", [])
    assert request_of(parsed) == RunRequest()
    not_options = {field.name for field in fields(RunRequest)} - parsed.params.keys()
    assert not_options == {"arguments", "folder", "schedule", "settings_files"}


def test_threads_run_jobs_from_folders_of_their_own(cloud):
    cloud()
    source = "import os; open('out', 'w').write(os.environ['NAME'] + open('data/n').read())"
    folders = [Path("..", name).resolve() for name in ("one", "two")]
    for folder in folders:
        files = {"job.py": source, "env": f"NAME={folder.name}", ".gitignore": "data"}
        write(files | {"data/n": folder.name}, folder)
    surroundings = (os.getcwd(), dict(os.environ))

    def run_in(folder):
        request = RunRequest(
            script="job.py",
            folder=folder,
            env_file=("env",),
            include=("d*",),
            report="report.json",
            image=os.environ["PODGUARD_IMAGE"],
        )
        store = Store()
        started = launching.launch(launching.plan(request, store), store)
        Watcher(store, started, OutputOnly(), resume=False).follow()
        return (folder / "outputs" / started.id / "out").read_text()

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(run_in, folders)) == ["oneone", "twotwo"]
    assert all((folder / "report.json").exists() for folder in folders)
    assert (os.getcwd(), dict(os.environ), os.listdir()) == (*surroundings, [])


def test_a_script_is_not_looked_for_in_the_folder_of_the_process():
    write({"job.py": "", "other/README": ""})
    with pytest.raises(UsageError, match="no such file"):
        RunRequest(script="job.py", folder=Path("other")).plan_input()
