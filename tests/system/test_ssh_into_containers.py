"""OpenSSH's clients against real Debian containers, whose apt has a repository on loopback."""

import functools
import io
import json
import subprocess
import tarfile
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from podguard.model.store import Store
from tests.support import CARD, eventually, parts, run, write
from tests.support.engines import import_image, running_engine
from tests.support.machines import card
from tests.support.rentals import PODGUARD, podguard, results, run_job
from tests.support.ssh import check_all_clients
from tests.support.terminals import Terminal

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ssh into containers")]

INSTALL = "apt-get update && apt-get install -y --no-install-recommends openssh-server"


@pytest.fixture(scope="module")
def repository():
    """A server of Debian's own packages, with the list of what was `asked` of it."""

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            server.asked.append(self.path)

    handler = functools.partial(Handler, directory=parts.part("ssh-packages"))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def engine(repository, tmp_path_factory):
    archive = tmp_path_factory.mktemp("image") / "root.tar"
    run("tar", "-cf", archive, "--exclude=*.deb", "-C", parts.part("cuda-image"), ".")
    with tarfile.open(archive, "a", dereference=True) as tar:
        tar.add(CARD, "card")
    source = f"deb [trusted=yes] http://127.0.0.1:{repository.server_port} ./"
    recipes = {
        "without-sshd": f"""FROM debian
            ENV PATH=/usr/sbin:/usr/bin:/sbin:/bin PYTHONPATH=/card OF_THE_IMAGE=yes
            ENV SIMCARD={json.dumps(card()["SIMCARD"])}
            RUN echo '{source}' > /etc/apt/sources.list && rm -r /var/lib/apt/lists/*""",
        "with-sshd": f"""FROM without-sshd
            RUN printf '#!/bin/sh\\nexit 101' > /usr/sbin/policy-rc.d \\
                && chmod +x /usr/sbin/policy-rc.d && {INSTALL} && usermod --lock root""",
        "offline": """FROM without-sshd
            RUN echo 'deb http://127.0.0.1:9 ./' > /etc/apt/sources.list""",
    }
    with running_engine() as client:
        import_image(client, "debian", archive.read_bytes())
        archive.unlink()
        for tag, text in recipes.items():
            recipe = io.BytesIO(text.encode())
            client.images.build(fileobj=recipe, tag=tag, network_mode="host", rm=True)
        yield client


@pytest.fixture(autouse=True)
def use_engine(engine, isolated, monkeypatch, repository):
    monkeypatch.setenv("DOCKER_HOST", engine.host)
    monkeypatch.setenv("PODGUARD_PROVIDER", "docker")
    repository.asked.clear()
    yield
    podguard("cancel", "--all")
    assert engine.containers.list(all=True) == []


def listening_in(container):
    """Return the addresses on which a container's processes listen."""
    pids = [row[1] for row in container.top()["Processes"]]
    lines = subprocess.check_output([parts.program("ss"), "-Hltunp"], text=True).splitlines()
    return {line.split()[4] for line in lines if any(f"pid={pid}," in line for pid in pids)}


@pytest.mark.parametrize("image", ["with-sshd", "without-sshd"])
def test_every_client_works_and_the_pod_stays_as_good_as_new(engine, repository, image):
    assert run_job("", "--image", image, "--keep", "10m", "--name", "it").returncode == 0
    assert repository.asked == []
    (container,) = engine.containers.list()
    before = listening_in(container)
    check_all_clients("it.podguard")
    with Terminal(*PODGUARD, "ssh") as terminal:
        assert terminal.ask("echo $OF_THE_IMAGE $PWD") == "yes /workspace/.podguard/run/job"
        assert listening_in(container) == before != set()
        terminal.type("exit\n")
        assert terminal.finish() == 0
    assert any("openssh-server" in path for path in repository.asked) == (image == "without-sshd")
    done = run_job("import os; print(os.listdir())", "--image", image)
    assert (done.stdout, "Took pod" in done.stderr) == ("['job.py']\n", True)
    assert results().keys() == {"by-scp", "by-scp-O", "by-rsync-a"}


def test_a_dev_pod_in_a_container_ends_when_idle_with_only_the_users_work():
    write({"a": "first\n"})
    with Terminal(*PODGUARD, "dev", "--image", "without-sshd", "--idle-timeout", "15s") as terminal:
        terminal.expect("vscode://")
        terminal.ask("echo second >> a; mkdir ~/.vscode-server; cp /bin/dash ~/.vscode-server/node")
        server = "~/.vscode-server/node -c 'while :; do echo > ~/.vscode-server/log; done'"
        terminal.type(f"setsid {server} >/dev/null 2>&1 & disown; exit\n")
        assert terminal.finish() == 0
    eventually(lambda: Store().all()[0].state == "ended")
    assert Store().all()[0].conclusion.outcome == "idle"
    assert results() == {"a": b"first\nsecond\n"}


def test_an_sshd_that_cannot_be_fetched_gets_one_line_and_the_pod_stays_usable():
    run_job("", "--image", "offline", "--keep", "10m")
    done = podguard("ssh")
    assert done.returncode == 2
    assert "podguard exec -it" in done.stderr.splitlines()[-1]
    assert podguard("exec", "--", "pwd").stdout == "/workspace/.podguard/run/job\n"
