"""The service, called as a program other than the command line would call it."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from pathlib import Path

import pytest

from podguard.cli.display.progress import OutputOnly
from podguard.cli.run import run, settings_in
from podguard.job.assembly import assemble
from podguard.model import option_values
from podguard.model.request import OPTIONS, Request
from podguard.model.store import Store
from podguard.planning.quote import terms_of
from podguard.service import launch
from podguard.service.watchers import Watcher
from podguard.system import documents
from podguard_entrypoint.errors import UsageError
from tests.support import write
from tests.support.plans import request_for


def test_a_request_has_the_options_and_defaults_of_the_command_line():
    parsed = run.make_context("run", [])
    assert settings_in(parsed).request == Request()
    not_options = {field.name for field in fields(Request)} - parsed.params.keys()
    worked_out = {"folder", "schedule", "settings_files", "saved_job", "is_dev", "retries"}
    assert not_options == {"arguments", *worked_out}


@pytest.mark.parametrize(
    "option", [each for each in OPTIONS if each.key != "resume"], ids=lambda o: o.key
)
def test_an_option_means_the_same_as_a_flag_a_variable_and_in_a_file(option, monkeypatch):
    usual = {"SWITCH": "true", "URL": "http://127.0.0.1:9/", "EACH": "a=1,2"}
    usual |= {"DURATION": "7m", "TIME_LIMIT": "7m", "DELAY_OR_OFF": "off", "CHECKS": "speed"}
    texts = {getattr(option_values, name): text for name, text in usual.items()}
    text = (option.kind.choices or [texts.get(option.kind, "7")])[-1]
    text = "vast" if option.name == "provider" else text
    if option.name == "sbatch":
        monkeypatch.setenv("PODGUARD_PROVIDER", "slurm")
    flag = [f"--{option.key}"] if option.kind is option_values.SWITCH else [f"--{option.key}", text]
    expected = request_for(flag)
    assert getattr(expected, option.name) != option.default
    assert documents.loads(Request, documents.dumps(expected)) == expected
    with monkeypatch.context() as patch:
        patch.setenv(option.variable, text)
        assert request_for([]) == expected
    write({"podguard.toml": f'{option.key} = "{text}"'})
    assert replace(request_for([]), settings_files=()) == expected


@pytest.mark.parametrize("gpu", ["H100:8", "8xH100", "H100x8"])
def test_a_count_in_the_gpus_name_goes_before_that_of_a_file(gpu):
    write({"podguard.toml": "gpu-count = 2"})
    assert terms_of(request_for(["--gpu", gpu])).gpu_count == 8


def test_threads_run_jobs_from_folders_of_their_own(cloud):
    cloud()
    source = "import os; open('out', 'w').write(os.environ['NAME'] + open('data/n').read())"
    folders = [Path("..", name).resolve() for name in ("one", "two")]
    for folder in folders:
        files = {"job.py": source, "env": f"NAME={folder.name}", ".gitignore": "data"}
        write(files | {"data/n": folder.name}, folder)
    surroundings = (os.getcwd(), dict(os.environ))

    def run_in(folder):
        request = Request(
            script="job.py",
            folder=folder,
            env_file=("env",),
            include=("d*",),
            report="report.json",
            image=os.environ["PODGUARD_IMAGE"],
        )
        store = Store()
        started = launch.launch(launch.quote_for(request, store), store)
        Watcher(store, started, OutputOnly(), resume=False).follow()
        return (folder / "outputs" / started.id / "out").read_text()

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(run_in, folders)) == ["oneone", "twotwo"]
    assert all((folder / "report.json").exists() for folder in folders)
    assert (os.getcwd(), dict(os.environ), os.listdir()) == (*surroundings, [])


def test_a_script_is_not_looked_for_in_the_folder_of_the_process():
    write({"job.py": "", "other/README": ""})
    with pytest.raises(UsageError, match="no such file"):
        assemble(Request(script="job.py", folder=Path("other")))
