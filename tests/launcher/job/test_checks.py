"""What is refused before anything is rented, what is only warned of, and what is left alone."""

import json
import resource
import socket
import sys
from pathlib import Path

import pytest

from podguard.providers.sim.scenario import ImageSpec
from tests.support import write
from tests.support.plans import dry_run, refusal
from tests.support.rentals import podguard

MEMBER = "[project]\nname = 'a'\ndependencies = ['b']\n[tool.uv.sources]\nb.workspace = true"


def notebook(*sources):
    return json.dumps({"cells": [{"cell_type": "code", "source": each} for each in sources]})


@pytest.fixture(autouse=True)
def simulator(index, cloud):
    index.add("papermill")
    index.add("ipykernel")
    return cloud()


def warnings_about(files, *arguments):
    write(files)
    return " ".join(dry_run(*arguments or ["job.py"]).warnings)


@pytest.mark.parametrize(
    ("files", "arguments", "words"),
    [
        ({"job.py": "x = 1\nprint(f'{x}'"}, ["job.py"], "job.py, line 2: SyntaxError"),
        ({"job.py": "return"}, ["job.py"], "job.py, line 1: SyntaxError: 'return' outside"),
        ({"job.py": "import a.b", "a/b.py": "if 1:\npass"}, ["job.py"], "a/b.py, line 2: Indent"),
        ({"job.py": "pass".encode("utf-16")}, ["job.py"], "save the file as UTF-8"),
        ({"job.py": "print 1"}, ["--", "torchrun", "--standalone", "job.py"], "job.py, line 1"),
        ({}, ["--", "python", "-c", "print("], "the command, line 1"),
        ({"train.py": ""}, ["--", "python", "trian.py"], "no such file; did you mean train.py?"),
        ({}, ["--", "bash", "scripts/go.sh"], "names scripts/go.sh, but there is no such file."),
        ({"a.py": "", ".gitignore": "a.py"}, ["--", "python", "-u", "a.py"], "--include a.py"),
        (
            {"p/__init__.py": "", "p/train.py": ""},
            ["--", "python", "-m", "p.trian"],
            "mean p.train?",
        ),
        ({"p/train.py": "print 1"}, ["--", "python", "-m", "p.train"], "p/train.py, line 1"),
        ({"p/train.py": "print 1"}, ["--", "python", "-um", "p.train"], "p/train.py, line 1"),
        ({"p/train.py": "print 1"}, ["--", "python", "-Wignore", "-mp.train"], "p/train.py, line"),
        ({"bad.py": "print 1"}, ["--", "env", "A=1", "python", "bad.py"], "bad.py, line 1"),
        ({"bad.py": "print 1"}, ["--", "zsh", "-c", "python bad.py"], "bad.py, line 1"),
        ({"bad.py": "print 1"}, ["--", "uv", "run", "-p", "python3", "bad.py"], "bad.py, line 1"),
        ({"p/train.py": "print 1"}, ["--", "deepspeed", "--module", "p.train"], "p/train.py, line"),
        ({}, ["--", "python a.py", "--lr", "1"], "all of it as -- sh -c 'LINE'"),
        ({}, ["--each", "p=it costs $5,dog", "--", "sh", "-c", "echo {p}"], "--env 'P={p}'"),
        ({}, ["--each", "p=a,dog; echo", "--", "timeout", "9", "bash", "-ec", "echo {p}"], "code"),
        ({}, ["--each", "p=a,$(b)", "--", "sh", "-c", 'echo "{p}"'], "'$(b)' of --each p"),
        (
            {"c.yml": "", "../c.yml": ""},
            ["--include", "../c.yml", "--", "true"],
            "the project has a c.yml too",
        ),
        ({}, ["--workdir", "..", "--", "true"], "no such folder inside this one"),
        ({}, ["--env", f"A={'x' * 200_000}", "--", "true"], "the variable A is longer than"),
        ({}, ["--env", "PODGUARD_STEP_TIMEOUT=600", "--", "true"], "is not a duration"),
        ({"job.py": "", "pyproject.toml": MEMBER}, ["job.py"], "in the workspace's top folder"),
        ({"a.ipynb": "{\n,"}, ["a.ipynb"], "a.ipynb, line 2: not a notebook"),
    ],
)
def test_a_doomed_job_is_refused(files, arguments, words):
    write(files)
    assert words in refusal(*arguments)


def test_a_refusal_rents_nothing_and_force_goes_on(simulator):
    write({"job.py": "print 1"})
    done = podguard("run", "job.py")
    assert (done.returncode, simulator.world.pods) == (2, {})
    assert "--force" in done.stderr
    done = podguard("run", "job.py", "--force")
    assert (done.returncode, len(simulator.world.pods)) == (1, 1)


@pytest.mark.parametrize(
    ("files", "arguments", "words"),
    [
        ({"job.py": "def f(): import a", "a.py": "print 1"}, [], "a.py, line 1"),
        ({"job.py": "print 1"}, ["job.py", "--setup", "2to3 -w ."], "job.py, line 1"),
        ({}, ["--setup", "git clone x", "--", "python", "x/a.py"], "names x/a.py"),
        ({}, ["--", "sh", "-c", "cd x && python a.py"], "names a.py"),
        ({"a.ipynb": notebook("!ls", "1\n)")}, ["a.ipynb"], "a.ipynb, code cell 2, line 2"),
        ({"job.py": "import a", "a.py": "", ".gitignore": "a.py"}, [], "Add --include a.py"),
        ({"job.py": "import os\nimport sklearn"}, [], "provide sklearn (job.py, line 2)"),
        ({"job.py": "import os\nos.environ['OPENAI_API_KEY']"}, [], "--env OPENAI_API_KEY=VALUE"),
        ({"a.ipynb": notebook("!pip install own")}, ["a.ipynb"], "own was not found"),
        ({"job.py": ""}, ["job.py", "--setup", "pip install own; true"], "own was not found"),
        ({"job.py": "import a", "src/a/__init__.py": ""}, [], "a lies under src"),
        ({"job.py": "", "requirements.txt": "a", ".gitignore": "*.txt"}, [], "txt is ignored"),
        ({"job.py": "open('token.json')", "token.json": ""}, [], "add --include token.json"),
        ({"job.py": "", "Dockerfile": ""}, [], "does not read Dockerfile by itself. Use --image"),
        ({"job.py": "", "setup.sh": ""}, [], "Use --setup 'bash setup.sh'"),
        ({"job.py": "", "environment.yml": "a: [\n\tb"}, [], "environment.yml is not installed"),
        ({".gitignore": "*.csv", "a.csv": "1"}, ["--", "cat", "a.csv"], "Add --include a.csv"),
        ({".gitignore": "d", "d/a": "1"}, ["--", "cat", "--in=d/a"], "Add --include d/a"),
        (
            {"../a.csv": "1"},
            ["--", "cat", "../a.csv"],
            "--include ../a.csv. In the pod, it is called",
        ),
        ({"job.py": ""}, ["--", "torchrun", "--nproc-per-node", "8", "job.py"], "--gpu-count 8"),
        ({"job.py": ""}, ["job.py", "--", "--budget", "5"], "--budget stands after --"),
        ({"job.py": "def f(): wandb.init()\nf()"}, [], "may need WANDB_API_KEY"),
        ({"job.py": "wandb.init()"}, [], "job.py, line 1 needs WANDB_API_KEY"),
        ({"job.py": "load('meta-llama/Llama-3.1-8B')"}, [], "gated model"),
        ({"job.py": ""}, ["job.py", "--", "--model=google/gemma-2-2b"], "--env HF_TOKEN"),
    ],
)
def test_what_is_likely_to_fail_is_warned_of(files, arguments, words):
    assert words in warnings_about(files, *arguments)


@pytest.mark.parametrize(
    ("files", "arguments"),
    [
        ({"job.py": "", "unused.py": "print 1"}, []),
        ({"job.py": "# coding: latin-1\nx = 'é'".encode("latin-1")}, []),
        ({"job.py": "\ufeffx = 1\r\n"}, []),
        ({"job.py": "import numpy, yaml, PIL.Image\ntry: import apex\nexcept OSError: pass"}, []),
        ({"job.py": "import sys; sys.path.append('lib'); import a", "lib/a.py": ""}, []),
        (
            {"job.py": "import sklearn, dotenv", "requirements.txt": "scikit-learn\npython-dotenv"},
            [],
        ),
        ({"job.py": "import os; os.getenv('MY_TOKEN'); os.environ['RANK']"}, []),
        ({"job.py": "wandb.init()"}, ["job.py", "--env", "WANDB_MODE=offline"]),
        ({"job.py": "load('meta-llama/Llama-3.1-8B')"}, ["job.py", "--env", "HF_TOKEN=x"]),
        ({"a.ipynb": notebook("len?", "if 0:\n    !pip install own")}, ["a.ipynb"]),
        ({"job.py": "import a", "src/a.py": ""}, ["job.py", "--env", "PYTHONPATH=src"]),
        ({"job.py": "MODELS = ['meta-llama/Llama-3.1-8B', 'google/gemma-2-2b']"}, []),
        ({"job.py": "if log:\n    wandb.init()"}, []),
        ({"job.py": "'''Set os.environ['HF_TOKEN'],\nand use --push_to_hub.'''"}, []),
        ({"job.py": "def f():\n    import trimesh\nf()"}, []),
        ({"job.py": "import a", "a.py": "if __name__ == '__main__':\n    wandb.init()"}, []),
        ({"job.py": "", "requirements.txt": "papermill", "poetry.lock": ""}, []),
        ({"job.py": "", ".gitignore": "out", "out/a": "1"}, ["job.py", "--", "--out_dir", "out"]),
        ({"job.py": "add_argument('--budget')"}, ["job.py", "--", "--budget", "5"]),
        ({"job.py": "", "Dockerfile": ""}, ["job.py", "--setup", ""]),
        ({}, ["--", "cat", "/etc/passwd", "/dev/null", "/tmp", "."]),
        ({}, ["--each", "p=it costs $5,a;b", "--", "sh", "-c", "echo '{p}'"]),
        ({"t.py": ""}, ["--", "python t.py>log.txt 2>&1"]),
        ({}, ["--", "bash", "-c", "python < t.py; python ~/x.py; python <<E\npass\nE"]),
        ({}, ["--", "uv", "run", "jupyter", "nbconvert", "a.ipynb", "--output", "a.py"]),
        ({"e.py": "import einops"}, ["--", "uv", "run", "--with", "einops", "e.py"]),
        ({"e.py": "import einops"}, ["--", "pip install einops && python e.py"]),
        ({}, ["--each", "lr=0.1,1e-4", "--", "sh", "-c", "echo {lr}"]),
        ({"tool/__main__.py": ""}, ["--", "python", "tool"]),
        ({}, ["--", "python", "/opt/train.py"]),
        ({}, ["--", "python", "-uc", "print(1)"]),
    ],
)
def test_an_ordinary_job_gets_no_warning(index, files, arguments):
    index.add("scikit-learn")
    index.add("python-dotenv")
    assert warnings_about(files, *arguments) == ""


def test_a_file_that_is_named_by_its_whole_path_is_pointed_out():
    warning = warnings_about({"data/a.csv": ""}, "--", "cat", str(Path("data/a.csv").absolute()))
    assert warning.endswith("is a path on this machine. In the pod, it is called data/a.csv.")


def test_a_command_without_the_dashes_is_told_the_right_form():
    done = podguard("run", "--gpu", "a40", "python", "train.py")
    assert (done.returncode, "podguard run -- python train.py" in done.stderr) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "words", [["FOO=1", "python", "a.py"], ["FOO=1 python a.py > f && cat f"]], ids=["env", "line"]
)
def test_a_command_that_is_typed_as_for_a_shell_runs(words):
    write({"a.py": "import os; print(os.environ['FOO'])"})
    done = podguard("run", "--", *words)
    assert (done.returncode, done.stdout) == (0, "1\n"), done.stderr


def test_a_large_script_is_planned_in_little_memory():
    def cap_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (250_000_000, 250_000_000))

    write({"job.py": f"import absent\nx = [{'1,' * 500_000}]"})
    done = podguard("run", "job.py", "--dry-run", preexec_fn=cap_memory)
    assert done.returncode == 0, done.stderr


def test_a_package_that_exists_only_to_fail_is_refused(index):
    index.add("sklearn", "0.0.post12")
    write({"job.py": "", "requirements.txt": "sklearn"})
    assert "ask for scikit-learn" in refusal("job.py")


def test_syntax_is_judged_for_the_pods_python(cloud):
    newest, since_3_10 = "lazy import json", "match 1:\n    case 1: pass"
    assert sys.version_info < (3, 15)
    cloud(images=(ImageSpec(env=("PYTHON_VERSION=3.15.0",)),))
    assert warnings_about({"job.py": newest}) == ""
    cloud(images=(ImageSpec(env=("PYTHON_VERSION=",)),))
    assert "may need Python 3.15" in warnings_about({})
    cloud(images=(ImageSpec(env=("PYTHON_VERSION=3.9.1",)),))
    assert "job.py, line 1" in refusal("job.py")
    assert "the pod has Python 3.9" in warnings_about({"job.py": since_3_10})


def test_a_token_that_is_set_at_home_is_named_and_never_shown(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    warning = warnings_about({"job.py": "import os; os.getenv('MY_TOKEN')"})
    assert (
        warning == "job.py, line 1 needs MY_TOKEN, which the pod does not get. Pass --env MY_TOKEN."
    )
    assert warnings_about({}, "job.py", "--env", "MY_TOKEN") == ""


def test_the_hub_is_asked_whether_the_job_may_download_a_model(index, serve, monkeypatch):
    def hub(request):
        is_gated = request.path == "/lab/closed/resolve/main/config.json"
        may_read = not is_gated or request.headers.get("Authorization") == "Bearer good"
        return (200, {}, b"") if may_read else (403, {"X-Error-Code": "GatedRepo"}, b"")

    monkeypatch.setenv("HF_ENDPOINT", serve(hub))
    index.add("transformers")
    source = "import transformers\nfrom_pretrained('lab/open')\nfrom_pretrained('lab/closed')"
    warning = warnings_about({"job.py": source, "requirements.txt": "transformers"})
    assert warning.startswith("job.py, line 3: lab/closed is a gated model")
    assert "gives no access" in warnings_about({}, "job.py", "--env", "HF_TOKEN=other")
    assert warnings_about({}, "job.py", "--env", "HF_TOKEN=good") == ""


def test_a_hub_that_fails_is_asked_again_by_the_next_plan(index, serve, monkeypatch):
    answer = [(503, {}, b"")]
    monkeypatch.setenv("HF_ENDPOINT", serve(lambda _: answer[0]))
    index.add("transformers")
    source = "import transformers\nfrom_pretrained('lab/closed')"
    assert warnings_about({"job.py": source, "requirements.txt": "transformers"}) == ""
    answer[0] = (403, {"X-Error-Code": "GatedRepo"}, b"")
    assert "is a gated model" in warnings_about({}, "job.py")


@pytest.mark.slow
def test_the_simulator_outlasts_a_slow_plan():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        write(
            {"job.py": "", "requirements.txt": f"-i http://127.0.0.1:{silent.getsockname()[1]}\na"}
        )
        done = podguard("run", "job.py", "--dry-run", "--provider", "sim")
    assert done.returncode == 0, done.stderr
