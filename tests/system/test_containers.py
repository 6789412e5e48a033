"""The entrypoint, `wrap` and the Docker provider, on a real engine and a real registry."""

import contextlib
import json
import os
import tempfile
import time
from pathlib import Path

import certifi
import docker
import pytest

from podguard import providers
from podguard.model.offer import Endpoint
from podguard.model.store import Store
from podguard.providers.docker.provider import DockerProvider
from podguard.providers.machines.link import link_to
from podguard.providers.sim.pod import SimulatedPod
from podguard_entrypoint import archive
from tests.support import ROOT, conformance, eventually, run, write
from tests.support.drawn_jobs import Direct, at_home, draw
from tests.support.engines import SITE, import_image, root_file_system, running_engine
from tests.support.hosts import USER, Network
from tests.support.machines import card
from tests.support.proxies import intercepting_proxy
from tests.support.registries import Registry
from tests.support.rentals import (
    attempts,
    kill_the_launcher,
    last_checkpoint,
    podguard,
    podguard_json,
    results,
    run_job,
    start_job,
    supervise_here,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("docker")]

IDLE = "trap 'exit 42' TERM; echo ready; while :; do sleep 0.1; done"


def on_card(sm=86, **settings):
    return {
        "SIMCARD": card(sm, **settings)["SIMCARD"],
        "PYTHONPATH": "/card",
        "PODGUARD_STATIC": "1",
    }


@pytest.fixture(scope="module")
def engine():
    with running_engine() as client:
        import_image(client, "base", root_file_system())
        import_image(client, "bare", root_file_system(torch=False))
        import_image(client, "shell", root_file_system(python=False))
        yield client


@pytest.fixture(autouse=True)
def use_engine(engine, isolated, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", engine.host)
    yield
    for container in engine.containers.list(all=True):
        container.remove(force=True)


def build(engine, dockerfile, tag, **arguments):
    with tempfile.TemporaryDirectory() as context:
        write({"Dockerfile": dockerfile, "podguard-entrypoint.pyz": archive.build()}, context)
        Path(context, "podguard-entrypoint.pyz").chmod(0o755)
        engine.images.build(
            path=context, tag=tag, buildargs=arguments, network_mode="none", forcerm=True
        )
    return tag


def recipe(name):
    return (ROOT / "images" / f"{name}.Dockerfile").read_text()


@pytest.fixture(scope="module")
def guarded(engine):
    return build(engine, recipe("runpod"), "guarded", BASE="base", GPUS="A40")


def start(engine, image, command=None, **options):
    return engine.containers.run(image, command, detach=True, **{"network_mode": "none", **options})


def finish(container):
    return container.wait(timeout=100)["StatusCode"], container.logs(stderr=False).decode()


def test_a_build_fails_for_gpus_that_it_could_not_run_on(engine):
    with pytest.raises(docker.errors.BuildError, match="code: 80") as failure:
        build(engine, recipe("runpod"), "never", BASE="base")
    assert "RTX 5090" in str(list(failure.value.build_log))
    with pytest.raises(docker.errors.BuildError, match="code: 80"):
        build(engine, recipe("rocm"), "never", BASE="base")


def test_the_cuda_and_rocm_recipes_build_on_bases_that_fit(engine):
    image = build(engine, recipe("cuda"), "cuda", BASE="base", GPUS="A40")
    assert finish(start(engine, image, "echo ran", environment=on_card())) == (0, "ran\n")
    rocm = f"""FROM base
        RUN echo "hip = '7.2'" > /{SITE}/torch/version.py
        RUN mkdir /{SITE}/amd_torch_device_gfx942-1.dist-info"""
    assert build(engine, recipe("rocm"), "rocm", BASE=build(engine, rocm, "rocm-base"))


@pytest.mark.parametrize(
    ("env", "exit_code"),
    [
        (on_card(), 0),
        (on_card(120), 80),
        (on_card(cuda="11.8"), 81),
        (on_card(fault="ecc"), 82),
        (on_card() | {"PODGUARD_REQUIRE": "absent"}, 83),
        ({}, 84),
    ],
)
def test_the_job_starts_only_after_a_pass_also_without_root_on_a_read_only_disk(
    engine, guarded, env, exit_code
):
    container = start(engine, guarded, "echo ran", environment=env, user="1234", read_only=True)
    assert finish(container) == (exit_code, "" if exit_code else "ran\n"), container.logs()


@pytest.mark.parametrize("on_exit", ["exit", "stop"])
def test_the_job_gets_its_terminal_and_its_signals(engine, guarded, on_exit):
    env = on_card() | {"PODGUARD_ON_EXIT": on_exit}
    container = start(
        engine,
        guarded,
        ["sh", "-c", f"test -t 0 && {IDLE}"],
        environment=env,
        tty=True,
        stdin_open=True,
    )
    eventually(lambda: b"ready" in container.logs())
    container.stop(timeout=60)
    assert finish(container)[0] == 42


def test_as_pid_1_it_reaps_orphans(engine, guarded):
    job = "import os, time; os.system('(sleep 0.1 &)'); time.sleep(1); os.system('ps -o stat')"
    exit_code, states = finish(
        start(
            engine,
            guarded,
            ["python3", "-c", job],
            environment=on_card() | {"PODGUARD_ON_EXIT": "stop"},
        )
    )
    assert exit_code == 0
    assert "STAT" in states
    assert "Z" not in states


def test_docker_stop_ends_a_gate_that_hangs(engine, guarded):
    container = start(engine, guarded, "echo ran", environment=on_card(fault="hang"))
    eventually(lambda: len(container.top()["Processes"]) > 1)
    container.stop(timeout=50)
    assert finish(container) == (143, "")


@pytest.fixture
def rented(cloud, tmp_path):
    """A pod in the simulator's books, and the options that make a container that pod."""
    simulator = cloud()
    world = simulator.world
    pod = SimulatedPod(
        "abc",
        "foreign",
        world.machines[0],
        1,
        1,
        "i",
        None,
        [],
        {},
        [],
        9,
        world.root / "abc",
        None,
        "/",
        {},
    )
    with world.lock:
        world.add(pod)
    (tmp_path / "volume").mkdir()
    env = {"RUNPOD_POD_ID": pod.id, "RUNPOD_API_KEY": pod.key, "RUNPOD_API_BASE_URL": simulator.url}
    return pod, env, {"network_mode": "host", "volumes": [f"{tmp_path}/volume:/workspace"]}


@pytest.mark.parametrize(
    ("setting", "state"),
    [
        ({"PODGUARD_HOLD": "1s"}, "stopped"),
        ({"PODGUARD_ON_FAIL": "terminate"}, "deleted"),
        ({"PODGUARD_ON_FAIL": "terminate", "PODGUARD_HOLD": "soon"}, "deleted"),
    ],
)
def test_a_failing_pod_saves_its_report_tells_someone_and_ends_itself(
    engine, guarded, rented, webhook, setting, state
):
    pod, env, options = rented
    env |= on_card(120) | setting | {"PODGUARD_NOTIFY": webhook[0]}
    assert finish(start(engine, guarded, "echo ran", environment=env, **options)) == (80, "")
    assert (pod.state, pod.ended_by, webhook[1][0]["blame"]) == (state, "pod", "gpu")
    assert json.loads(Path("../volume/.podguard/report-abc.json").read_text())["blame"] == "gpu"


def test_by_default_the_verdict_stays_in_the_log_first(engine, guarded, rented):
    pod, env, options = rented
    container = start(engine, guarded, "echo ran", environment=env | on_card(120), **options)
    eventually(lambda: b"in 2m pod abc will be stopped" in container.logs())
    time.sleep(0.5)
    assert pod.state == "starting"


def test_a_finished_job_does_not_run_again_but_an_interrupted_one_does(engine, guarded, rented):
    pod, env, options = rented
    env |= on_card() | {"PODGUARD_ON_EXIT": "stop", "PODGUARD_HOLD": "0"}
    job = ["sh", "-c", f"test -e /workspace/go && echo done && exit 3; {IDLE}"]
    container = start(engine, guarded, job, environment=env, **options)
    eventually(lambda: b"ready" in container.logs())
    container.stop()
    assert pod.state == "starting"
    Path("../volume/go").touch()
    for output in ("done\n", ""):
        pod.state = "starting"
        assert finish(start(engine, guarded, job, environment=env, **options)) == (3, output)
        assert pod.state == "stopped"


@pytest.mark.parametrize("before", [[], ["sh", "-c", '"$@"; exit $?', "sh"]], ids=["1", "child"])
def test_all_that_a_job_wrote_on_the_containers_disk_outlasts_the_stop(
    engine, guarded, rented, before
):
    pod, env, options = rented
    script = "mkdir -p /app /usr/lib/x; touch /app/a /tmp/b /usr/lib/x/c /workspace/d"
    options["entrypoint"] = [*before, "podguard-entrypoint", "--"]
    job = start(engine, guarded, ["sh", "-c", script], environment=env | on_card(), **options)
    assert (finish(job)[0], pod.state) == (0, "stopped")
    saved = Path("../volume/.podguard/results-abc")
    assert {str(p.relative_to(saved)) for p in saved.rglob("*") if p.is_file()} == {
        "app/a",
        "tmp/b",
    }


def test_an_images_own_workspace_is_no_volume(engine, guarded, rented):
    pod, env, _ = rented
    options = {"environment": env | on_card(), "network_mode": "host", "working_dir": "/workspace"}
    container = start(engine, guarded, "touch model", **options)
    eventually(lambda: b"has no volume: /workspace/model." in container.logs())
    assert pod.state == "starting"
    container.exec_run("rm /workspace/model")
    assert (finish(container)[0], pod.state) == (0, "stopped")


@pytest.mark.parametrize("is_packed", [True, False])
def test_without_ca_certificates_the_key_goes_only_where_our_own_roots_vouch(
    engine, guarded, rented, tmp_path, monkeypatch, is_packed
):
    pod, env, options = rented
    with intercepting_proxy(tmp_path, {"api.invalid": env["RUNPOD_API_BASE_URL"]}) as (proxy, root):
        if is_packed:
            monkeypatch.setattr(certifi, "where", lambda: root)
        write({"../volume/gate.pyz": archive.build.__wrapped__()})
        env |= {"RUNPOD_API_BASE_URL": "https://api.invalid", "HTTPS_PROXY": proxy}
        env |= on_card(120) | {"PODGUARD_ON_FAIL": "terminate"}
        gate = ["python3", "/workspace/gate.pyz", "--"]
        container = start(engine, guarded, "true", entrypoint=gate, environment=env, **options)
        eventually(lambda: pod.state == "deleted" or b"did not accept" in container.logs())
    assert pod.state == ("deleted" if is_packed else "starting")


def test_a_run_goes_to_the_current_context_unless_docker_host_is_set(engine, monkeypatch):
    monkeypatch.delenv("DOCKER_HOST")
    locate = providers.named("docker").locate
    write({".docker/config.json": "{}"}, Path.home())
    run("docker", "context", "create", "mine", "--docker", f"host={engine.host}")
    assert (locate({}).url, locate({"DOCKER_CONTEXT": "mine"}).url) == ("", engine.host)
    run("docker", "context", "use", "mine")
    assert locate({"DOCKER_HOST": "unix:///other.sock"}).url == "unix:///other.sock"
    assert locate({}).url == engine.host
    endpoint = locate({})
    monkeypatch.setenv("DOCKER_CONTEXT", "gone")  # which a run that has begun does not mind
    conformance.the_list_has_every_pod_by_name(providers.connect(endpoint), "shell")


@pytest.fixture
def over_ssh(engine, tmp_path, monkeypatch):
    """Return the engine's address behind an `ssh` that knows one login, and runs commands here."""
    script = """#!/bin/sh
        [ "$1" = -G ] && echo hostname 127.0.0.1 && exit
        case "$*" in *"-l me -p 2222 -- box "*) ;; *) echo Permission denied >&2; exit 255;; esac
        for last; do :; done
        DOCKER_HOST=unix:///none exec sh -c "$last\""""
    write({"ssh": script}, tmp_path / "bin")
    (tmp_path / "bin/ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin{os.pathsep}{os.environ['PATH']}")
    return f"ssh://me@box:2222{engine.host.removeprefix('unix://')}"


def test_an_engine_is_reached_through_ssh(engine, over_ssh):
    wrapped = podguard_json("wrap", "base", "-t", "far", env={"DOCKER_HOST": over_ssh})
    assert engine.images.get("far").id == wrapped["id"]
    start(engine, "shell", "sleep 60", labels={"podguard.port": "8000"})
    assert [pod.address for pod in DockerProvider(over_ssh).pods()] == ["https://127.0.0.1:8000"]


def test_what_ssh_complains_of_is_passed_on(over_ssh):
    done = podguard("wrap", "base", "-t", "far", env={"DOCKER_HOST": "ssh://stranger@box"})
    assert done.returncode == 87
    assert done.stderr.endswith("ssh://stranger@box: Permission denied\n")


@pytest.mark.parametrize("check", conformance.CHECKS)
def test_the_provider_conforms(engine, check):
    check(providers.connect(Endpoint("docker", engine.host)), "shell")


@pytest.fixture
def host_with_docker(engine, monkeypatch):
    """A host behind sshd, whose user may use the engine and is not root."""
    socket = Path(engine.host.removeprefix("unix://"))
    socket.parent.chmod(0o711), os.chown(socket, USER, USER)
    with Network() as network:
        monkeypatch.setenv("PATH", network.variables["PATH"])
        env = {"DOCKER_HOST": engine.host}
        yield network.add("alpha", torch=False, env=env, binds=[socket.parent])
        assert (network.hosts["alpha"].pods(), engine.containers.list(all=True)) == ([], [])


@pytest.mark.parametrize("check", conformance.CHECKS[:1])
def test_a_host_conforms_with_an_image(host_with_docker, check):
    link_to.cache_clear()
    check(providers.connect(Endpoint("ssh", "alpha")), "shell")


def test_with_an_image_a_job_runs_in_docker_on_the_host(engine, host_with_docker, serve):
    variables = "".join(f"\nENV {name} {json.dumps(value)}" for name, value in on_card().items())
    registry = serve(lambda _: (404, {}, b"{}")).removeprefix("http://")
    image = build(engine, f"FROM bare{variables}", f"{registry}/only-there")
    ports, volumes = run("ss", "-Hltn", "sport", "8723").stdout, engine.volumes.list()
    source = "import os, time; open(os.path.expanduser('~/result'), 'w').write(os.getcwd())"
    options = ("--host", "alpha", "--image", image, "--linger", "1s")
    process, run_id = start_job(f"{source}; print('ready'); time.sleep(4)", *options)
    assert run("ss", "-Hltn", "sport", "8723").stdout == ports
    kill_the_launcher(process, run_id)
    eventually(lambda: not engine.containers.list())
    assert podguard("attach", run_id).returncode == 0
    assert results() == {"_elsewhere/home/result": b"/workspace/.podguard/run/job"}
    assert engine.volumes.list() == volumes


def test_a_job_runs_in_an_unmodified_container(engine):
    variables = "".join(f"\nENV {name} {json.dumps(value)}" for name, value in on_card().items())
    image = build(engine, f'FROM bare{variables}\nUSER 1234\nENTRYPOINT ["false"]', "plain")
    source = (
        "import os; print(os.getcwd()); open('result', 'w').write(str(os.path.exists('/card')))"
    )
    done = run_job(source, "--provider", "docker", "--image", image)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("/workspace/")
    assert results() == {"result": b"True"}
    assert (engine.containers.list(all=True), engine.volumes.list()) == ([], [])


def test_in_a_real_container_limits_a_hang_and_an_oom_kill_are_seen(engine, monkeypatch):
    variables = "".join(f"\nENV {name} {json.dumps(value)}" for name, value in on_card().items())
    options = ("--provider", "docker", "--image", build(engine, f"FROM bare{variables}", "small"))
    limits = {"mem_limit": "300m", "memswap_limit": "300m", "nano_cpus": 1_500_000_000}
    access = DockerProvider._gpu_access
    monkeypatch.setattr(DockerProvider, "_gpu_access", lambda *a: access(*a) | limits)
    source = """if 1:
        import subprocess, sys, time
        held = b"x" * 80_000_000
        subprocess.run([sys.executable, "-c", "b'x' * 10**9"])
        def wait_for_worker(): time.sleep(600)
        wait_for_worker()"""
    assert supervise_here(source, *options, "--idle-timeout", "4s").outcome == "idle"
    ((machine,), (usage,)) = attempts("machine"), attempts("usage")
    assert (machine["ram_bytes"], machine["cpus"]) == (300 << 20, 1.5)
    assert 80e6 < usage["ram_bytes"] < 200e6
    assert "in wait_for_worker" in podguard("logs", "id").stderr
    assert "run out of RAM" in " ".join(Store().find("id").warnings)


def test_a_job_that_waits_for_a_server_from_its_setup_is_not_idle(engine):
    variables = "".join(f"\nENV {name} {json.dumps(value)}" for name, value in on_card().items())
    options = ("--provider", "docker", "--image", build(engine, f"FROM bare{variables}", "small"))
    server = (
        "import subprocess, sys; quiet = subprocess.DEVNULL; "
        "subprocess.Popen([sys.executable, '-c', 'while 1: pass'], "
        "start_new_session=True, stdout=quiet, stderr=quiet)"
    )
    options += ("--setup", f'python -c "{server}"', "--idle-timeout", "3s")
    assert supervise_here("import time; time.sleep(9)", *options).outcome == "succeeded"


@pytest.fixture
def in_a_container(engine):
    variables = "".join(f"\nENV {name} {json.dumps(value)}" for name, value in on_card().items())
    dockerfile = (
        f"FROM bare{variables}\nENV HOME /root\nRUN mkdir /root /app && echo 1 > /app/config"
    )
    return ("--provider", "docker", "--image", build(engine, dockerfile, "with-an-app"))


@pytest.mark.parametrize("seed", range(3))
def test_a_drawn_job_gives_its_files_in_a_used_container_and_after_a_move(
    engine, in_a_container, seed
):
    other, plan = draw(7500 + seed), draw(7000 + seed)
    direct = Direct(plan)
    assert podguard("run", "job.py", *in_a_container, "--keep", "5m", "--", other).returncode == 0
    options = (*in_a_container, "--checkpoint-dir", "ck", "--env", "HALFWAY=wait", "--detach")
    run_id = podguard("run", "job.py", *options, "--", plan).stdout.strip()
    eventually(lambda: last_checkpoint(Store().find(run_id)))
    (used,) = engine.containers.list()
    used.remove(force=True)
    done = podguard("attach", run_id)
    assert done.returncode == 0, done.stderr
    direct.judge(done.stdout, at_home(run_id))


def test_all_but_the_systems_own_folders_are_searched(in_a_container):
    folders = "/usr/src/app /var/tmp /librispeech /opt/out /var/log /usr/lib/x /var/cache /etc"
    script = f"for each in {folders}; do mkdir -p $each; echo 1 > $each/f; done"
    assert podguard("run", *in_a_container, "--", "sh", "-c", script).returncode == 0
    assert set(results()) == {f"_elsewhere/disk{each}/f" for each in folders.split()[:5]}


def test_a_pod_whose_job_has_changed_the_image_is_not_used_again(engine, in_a_container):
    script = "echo 2 >> /app/config; cat /app/config"
    done = podguard("run", *in_a_container, "--each", "n=1,2", "--", "sh", "-c", script, "{n}")
    assert "its job has changed /app/config" in done.stderr
    assert [path.read_text() for path in Path().glob("outputs/*/*/disk/app/config")] == [
        "1\n2\n"
    ] * 2


def test_an_image_without_python_is_blamed(engine):
    done = run_job("", "--provider", "docker", "--image", "shell")
    assert done.returncode == 83
    assert "no Python" in done.stderr
    assert len(done.report["attempts"]) == 1


def test_gpus_judges_by_an_image_that_only_the_engine_has():
    podguard_json("wrap", "base", "-t", "labelled")
    done = podguard("gpus", "--provider", "docker", "--image", "labelled")
    assert "read from its podguard label" in done.stdout + done.stderr


def test_a_wrapped_image_keeps_its_settings_and_is_known_from_its_manifest(engine, tmp_path):
    original = build(
        engine,
        'FROM base\nUSER 1234\nWORKDIR /tmp\nENTRYPOINT ["echo", "own"]\nCMD ["default"]',
        "original",
    )
    with contextlib.closing(Registry(tmp_path, password=False)) as registry:
        tag = f"{registry.host}/wrapped:1"
        wrapped = podguard_json("wrap", original, "-t", tag)["id"]
        assert podguard_json("wrap", tag, "-t", "twice")["id"] == wrapped
        config = engine.images.get(tag).attrs["Config"]
        assert (config["User"], config["WorkingDir"]) == ("1234", "/tmp")
        assert finish(start(engine, tag, environment=on_card())) == (0, "own default\n")
        assert finish(start(engine, tag, environment=on_card(120))) == (80, "")

        engine.images.push(tag)
        pushed = len(registry.log.read_text())
        answer = podguard_json(
            "inspect",
            tag,
            "--gpu",
            "5090",
            env={"DOCKER_HOST": "unix:///none", "PODGUARD_HOME": str(tmp_path / "other")},
        )
        assert answer["verdict"] == "fail"
        assert answer["basis"] == "read"
        assert answer["source"] == "its podguard label"
        fetched = {
            word
            for word in registry.log.read_text()[pushed:].split()
            if word.startswith("/v2/wrapped/blobs/")
        }
        assert fetched == {f"/v2/wrapped/blobs/{wrapped}"}, "only the config"

    child = build(
        engine, f"FROM {tag}\nUSER 0\nRUN sed -i s/2.4.1/2.9.9/ /{SITE}/torch/version.py", "child"
    )
    assert podguard_json("inspect", child)["basis"] == "guessed"
    assert podguard_json("inspect", child, "--deep")["torch"] == "2.9.9+cu124"


@pytest.mark.parametrize("arguments", ["wrap base -t x", "run --provider docker -- true"])
def test_without_an_engine_it_says_so_in_one_line(arguments):
    done = podguard(*arguments.split(), env={"DOCKER_HOST": "unix:///none"})
    assert done.returncode == 87
    assert done.stderr.count("\n") == 1
    assert "Docker engine" in done.stderr
