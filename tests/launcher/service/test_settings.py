"""Settings hold wherever they are written, and secrets stay out of what is stored and shown."""

import json
import os
import re
from pathlib import Path

import pytest

import podguard as api
from podguard.images.image import Image
from podguard.images.registry import Registry
from podguard.model.store import Store
from podguard.providers.sim.scenario import ImageSpec
from tests.support import git, write
from tests.support.plans import dry_run, quote_for, refusal
from tests.support.rentals import only_pod, podguard, results, run_job

TOKEN = "hf_" + "k3" * 17


@pytest.fixture(autouse=True)
def simulator(cloud):
    return cloud()


def plan_for(*arguments):
    return quote_for([*arguments, "--", "true"], Store()).plan


@pytest.mark.parametrize(
    ("files", "source"),
    [
        ({"../podguard.toml": "budget = 5"}, "../podguard.toml"),
        ({"pyproject.toml": "[tool.podguard]\nbudget = 5", "podguard.toml": "disk = 9"}, "pyproj"),
        ({"podguard.toml": "budget = 5\n[tool.podguard]\ndisk = 9"}, "podguard.toml"),
        ({"../podguard.toml": "budget = 9", "podguard.toml": "budget = 5"}, "podguard.toml, ../"),
        ({"~/.config/podguard/config.toml": "budget = 5"}, "config.toml"),
        ({"~/.config/podguard/config.toml": "budget = 9", "../podguard.toml": "budget = 5"}, "../"),
    ],
)
def test_a_budget_holds_and_the_plan_says_where_from(files, source):
    git("init")
    Path("sub").mkdir(), os.chdir("sub")
    write({os.path.expanduser(name): content for name, content in files.items()})
    quote = dry_run("--", "true")
    assert quote.budget_usd == 5
    assert source in re.search("(?m)^Settings .*", quote.text)[0]


def test_the_search_ends_at_the_top_of_the_checkout_and_at_a_folder_of_everyones():
    write({"../podguard.toml": "budget = 5"})
    assert plan_for().request.budget == 5
    Path("..").chmod(0o1777)
    assert plan_for().request.budget is None
    Path("..").chmod(0o700), git("init")
    assert plan_for().request.budget is None


def test_from_a_subfolder_paths_stay_right_and_another_projects_setup_does_not_count():
    top = "env-file = 'keys'\noutput = 'runs'\nsetup = 'make'\nenv = { A = 1, B = 1 }"
    write({"podguard.toml": top, "keys": "C=3", "sub/podguard.toml": "env = { B = 2 }"})
    os.chdir("sub")
    plan = plan_for()
    assert (plan.task.env, plan.task.setup) == ({"A": "1", "B": "2", "C": "3"}, None)
    assert Path(plan.results.folder).resolve() == Path("../runs").resolve()
    assert "(but for its setup)" in dry_run("--", "true").text


def test_a_setting_below_a_table_of_variables_is_refused():
    write({"podguard.toml": "[env]\nA = '1'\nbudget = 5"})
    assert "budget stands below [env]" in refusal("--", "true")


def test_numbers_arrive_as_they_are_written():
    write({"podguard.toml": "budget = 1.50\neach = { v = [1.10, 1.1] }\nenv = { CUDA = 12.10 }"})
    quote = quote_for(["--", "echo", "{v}"], Store())
    assert quote.variations.values == {"v": ("1.10", "1.1")}
    assert (quote.plan.task.env, quote.plan.request.budget) == ({"CUDA": "12.10"}, 1.5)


def test_endless_values_are_refused_at_once():
    with pytest.raises(api.PodguardError, match="at most"):
        api.launch(args=["echo", "{s}"], each={"s": range(10**9)})


def test_with_a_budget_and_no_timeout_the_budget_is_the_limit():
    assert plan_for("--budget", "600").timeout > 600 / 0.44 * 3600
    assert plan_for("--budget", "600", "--timeout", "2h").timeout == 7200
    assert "1 GPU; --budget $600.00, which buys about" in dry_run("--budget=600", "--", "true").text
    assert "2 GPUs; --timeout 24h" in dry_run("--gpu-count=2", "--", "true").text


def test_the_hubs_token_is_taken_from_its_login():
    assert "no such variable" in refusal("--env", "HF_TOKEN", "--", "true")
    write({".cache/huggingface/token": f"{TOKEN}\n"}, Path.home())
    assert plan_for("--env", "HF_TOKEN").task.env == {"HF_TOKEN": TOKEN}


def files_with(secret):
    paths = (p for top in ("../state", "outputs") for p in Path(top).rglob("*") if p.is_file())
    return [
        path for path in (*paths, Path("../report.json")) if secret.encode() in path.read_bytes()
    ]


@pytest.mark.slow
@pytest.mark.parametrize("options", [["--env", "HF_TOKEN"], ["--each", "n=1,2", "--env", "N={n}"]])
def test_a_secret_reaches_the_job_and_nothing_else(webhook, monkeypatch, options):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    url, posts = webhook
    setup = ("--setup", f"test {TOKEN} = $(echo {TOKEN[::-1]} | rev)")
    source = "import sys; print(sys.argv[1][::-1])"
    done = run_job(source, *options, *setup, "--notify", url, "--", f"--token={TOKEN}")
    assert f"--token={TOKEN}"[::-1] in done.stdout, done.stderr
    assert done.report["command"][-1] == "--token=<secret HF_TOKEN>"
    listed = podguard("ps", "--all", "--json").stdout
    assert posts and TOKEN not in done.stderr + json.dumps(posts) + listed
    assert files_with(TOKEN) == []


@pytest.mark.slow
def test_a_resumed_run_gets_the_secret_from_its_variable(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", TOKEN)
    source = "import sys; open('state', 'w').write('1'); print(sys.argv[1][::-1])"
    run_id = run_job(source, "--checkpoint-dir", "state", "--", TOKEN).report["id"]
    assert podguard("run", "--resume", run_id).stdout == f"{TOKEN[::-1]}\n"
    monkeypatch.delenv("MY_TOKEN")
    assert "add --env MY_TOKEN=" in podguard("run", "--resume", run_id).stderr


def test_a_secret_in_front_of_a_command_is_masked_and_one_among_a_batchs_values_refused(
    monkeypatch,
):
    assert TOKEN not in dry_run("--", f"HF_TOKEN={TOKEN}", "true").text
    monkeypatch.setenv("MY_TOKEN", TOKEN)
    assert "with --env MY_TOKEN" in refusal("--each", f"k=a,{TOKEN}", "--", "echo", "{k}")
    assert dry_run("--each", "k=shakespeare,b", "--env", "DATA_KEY={k}", "--", "true").jobs


def test_a_count_in_the_flag_wins_over_that_of_the_settings():
    write({"podguard.toml": "gpu-count = 2"})
    assert [plan_for("--gpu", gpu).terms.gpu_count for gpu in ("A40:4", "A40")] == [4, 2]


def test_a_value_that_is_no_secret_is_shown():
    quote = dry_run("--env", "MODEL=openai-community/gpt2", "--", "echo", "openai-community/gpt2")
    assert quote.command == ["echo", "openai-community/gpt2"]


@pytest.mark.parametrize(
    ("path", "options", "mount"),
    [
        ("/workspace/venv/bin:/usr/bin", [], "/volume"),
        ("/workspace/venv/bin:/usr/bin", ["--volume", ":/data"], "/data"),
        ("/workspaces/bin:/usr/bin", [], "/workspace"),
    ],
)
def test_the_volume_hides_none_of_the_images_programs(cloud, path, options, mount):
    cloud(images=(ImageSpec(env=(f"PATH={path}",)),))
    assert plan_for(*options).terms.volume_path == mount


@pytest.mark.parametrize(
    ("config", "step", "options", "mount"),
    [
        ({"WorkingDir": "/workspace/axolotl"}, "", [], "/volume"),
        ({}, "COPY . /workspace/app # buildkit", [], "/volume"),
        ({}, "ENV HF_HOME=/workspace/hub", [], "/workspace"),
        ({"WorkingDir": "/workspace"}, "", ["--checkpoint-dir", "/workspace/ck"], "/workspace"),
    ],
)
def test_the_volume_hides_none_of_the_images_files(monkeypatch, config, step, options, mount):
    image = Image("sha256:0", "x86_64", config, (step,), (), 1, ())
    monkeypatch.setattr(Registry, "image", lambda *_: image)
    assert plan_for(*options).terms.volume_path == mount


@pytest.mark.slow
def test_the_images_variables_put_no_installers_cache_on_the_volume_and_spare_the_ram(cloud):
    env = ("UV_CACHE_DIR=/workspace/.cache/uv/", "HF_XET_HIGH_PERFORMANCE=1", "PIP_CACHE_DIR=/pip")
    simulator = cloud(images=(ImageSpec(env=env),))
    done = podguard("run", "--", 'echo "$UV_CACHE_DIR,$HF_XET_HIGH_PERFORMANCE,$PIP_CACHE_DIR"')
    assert (done.stdout, only_pod(simulator).machine.host.ram_gb) == (",,/pip\n", 50)


@pytest.mark.slow
@pytest.mark.parametrize("start", ["", "proj/"])
def test_a_workdir_is_where_setup_and_the_job_run_and_paths_begin(start):
    source = "print(open('../top').read(), open('made').read()); open('a', 'w'); open('b', 'w')"
    write({"top": "1", "proj/job.py": source})
    options = ("--workdir", "proj", "--setup", "printf 2 > made", "--collect", f"{start}a")
    done = podguard("run", f"{start}job.py", *options)
    assert (done.stdout, results()) == ("1 2\n", {"proj/a": b""}), done.stderr
