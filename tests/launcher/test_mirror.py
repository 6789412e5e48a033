"""Copying results home from a job that keeps changing them, or an agent that cannot be trusted."""

import contextlib
import hashlib
import itertools
import json
import os
import random
import shutil
import threading
import time
from pathlib import Path

import pytest

from podguard.agent_client.channel import AgentError, Channel, UnreachableError
from podguard.agent_client.local_tree import LocalTree
from podguard.agent_client.mirror import Mirror, listing_of
from podguard.plumbing.clock import Timeouts
from podguard.records.spec import ResultOptions
from podguard.runs import copies
from podguard.service.launching import unplanned
from podguard_entrypoint.agent import elsewhere, listing, protocol, results, uploads
from podguard_entrypoint.agent.downloads import Downloads
from podguard_entrypoint.agent.state import AgentState
from tests.support import eventually, write
from tests.support.records import attempt_of


def ignore(*_):
    pass


def test_a_result_cannot_be_written_outside_its_folder():
    class HostileAgent:
        piece_size, pieces_at_once = 100, lambda _: 1

        def __init__(self, *entry):
            self.entry = entry

        def call(self, verb, **_):
            page = {"entries": [self.entry], "total": 1}
            return (page, b"") if verb == "listing" else ({"fresh": [True]}, b"x")

    escaped = Path("escaped").absolute()
    links = [("link", target) for target in ("..", "/etc", "self/..")]
    for name, link in [("../escaped", None), (str(escaped), None), *links]:
        agent = HostileAgent(name, "", 1, "v", 0o644, link)
        mirror = Mirror(agent, LocalTree(Path("results"), Path("journal")))
        with pytest.raises(AgentError, match="outside"):
            mirror.fetch(listing_of(agent, "results", ignore), ignore)
    assert not escaped.exists()


class Pod:
    """The agent's real listings and reads, with something happening before each request."""

    piece_size, at_once = 40, 1

    def __init__(self, monkeypatch, **plan):
        monkeypatch.setenv("TMPDIR", os.path.abspath("tmp"))
        monkeypatch.setattr(copies, "Channel", lambda *_: self)
        os.makedirs("volume/.podguard/run/attempt-1")
        self.state = AgentState("volume/.podguard/run/attempt-1")
        self.state.update(plan=protocol.PodSettings(1, 1, 1, **plan))
        self.job = Path(self.state.job_folder)
        self.job.mkdir()
        results.record_baseline(self.state)
        self.state.update(baseline_time=0.1)
        self.meanwhile, self.bytes_sent = ignore, 0
        self.run = unplanned("run", "runpod", ResultOptions(os.path.abspath("outputs")))
        self._downloads, self._turn = Downloads(self.state), threading.Lock()

    def pieces_at_once(self):
        return self.at_once

    def call(self, verb, **fields):
        with self._turn:
            self.meanwhile()
        answer, data = (
            (self._downloads.page(**fields), b"")
            if verb == "listing"
            else self._downloads.read(**fields)
        )
        self.bytes_sent += len(data)
        return json.loads(json.dumps(answer)), data

    def status(self):
        return protocol.Status(boots=1)

    def copies(self):
        """As a supervisor that has just taken the run up would make them."""
        return copies.Copies(self.run, attempt_of(), Timeouts())

    def finish(self, any_size=False):
        self.meanwhile = ignore
        return self.copies().finish(ignore, with_checkpoint=False, any_size=any_size).notes


def seen_through_links(folder, depth=4):
    """Return what a program would read under each path."""
    found = {}
    for path in Path(folder).iterdir() if depth and Path(folder).is_dir() else ():
        if path.is_file():
            found[path.name] = (path.read_bytes(), os.access(path, os.X_OK))
        below = seen_through_links(path, depth - 1)
        found |= {f"{path.name}/{name}": content for name, content in below.items()}
    return found


def change_something(job, chance):
    """Few names and few sizes, so that files often take each other's places."""

    def anywhere():
        root = job if chance.random() < 0.85 else job.parent / "store"
        return root.joinpath(*chance.choices("abc", k=chance.randint(1, 3)))

    def clear(path):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(True)

    path, other, kind = anywhere(), anywhere(), chance.random()
    with contextlib.suppress(OSError):
        if kind < 0.15:
            return clear(path)
        if kind < 0.35:
            return other.rename(path) if kind < 0.3 else other.chmod(0o755)
        if kind < 0.45 and path.parent.is_file():
            clear(path.parent)
        path.parent.mkdir(parents=True, exist_ok=True)
        if kind > 0.6:
            clear(path)
        if kind > 0.8:
            path.symlink_to(other if kind > 0.9 else os.path.relpath(other, path.parent))
        elif path.resolve().is_relative_to(job.parent):
            path.write_bytes(chance.randbytes(chance.choice([0, 30, 100])))
    return None


def leads_above(link, job):
    real = Path(os.path.realpath(link))
    return real != job and not any(map(real.is_relative_to, (job, job.parent / "store")))


@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(n, marks=pytest.mark.slow) for n in range(10, 150))]
)
def test_what_comes_home_equals_the_pod_whatever_the_job_does_meanwhile(seed, monkeypatch):
    chance, pod = random.Random(seed), Pod(monkeypatch)
    pod.at_once = 1 + seed % 4
    monkeypatch.setattr(results, "_TICK", 0.005)

    def meddle():
        for _ in range(chance.choice([0, 0, 1, 3])):
            with contextlib.suppress(RuntimeError):  # pathlib's word for a loop of links
                change_something(pod.job, chance)
        if chance.random() < 0.03:
            raise UnreachableError

    pod.meanwhile = meddle
    for _ in range(40):
        with contextlib.suppress(UnreachableError):
            meddle()
            pod.copies()._copy_results_so_far(ignore)
    for link in [path for path in pod.job.parent.rglob("*") if path.is_symlink()]:
        if leads_above(link, pod.job):  # as a moved link may; what lies there is the agent's
            link.unlink()
    pod.finish()
    home = pod.run.results_folder
    assert all(Path(os.path.realpath(path)).is_relative_to(home) for path in home.rglob("*"))
    moved_away = seen_through_links(home / "_elsewhere/parent", depth=8)
    assert moved_away.items() <= seen_through_links(pod.job.parent, depth=8).items()
    shutil.rmtree(home / "_elsewhere", ignore_errors=True)
    assert seen_through_links(home) == seen_through_links(pod.job)


def test_a_renamed_file_does_not_travel_again(monkeypatch):
    pod = Pod(monkeypatch)
    pod.piece_size = 1 << 20
    write({"out/model.pt": bytes(4_000_000)}, pod.job)
    pod.finish()
    (pod.job / "out").rename(pod.job / "final")
    pod.finish()
    assert list(seen_through_links(pod.run.results_folder)) == ["final/model.pt"]
    assert pod.bytes_sent < 4_050_000


def test_a_file_with_the_inode_size_and_time_of_another_is_not_taken_for_it(monkeypatch):
    pod = Pod(monkeypatch)
    pod.piece_size = 1 << 20
    for name in "ab":
        if name == "b":
            (pod.job / "a").rename(pod.job / "b")  # as good as a reused inode
        (pod.job / name).write_bytes(name.encode() * 1_000_000)
        os.utime(pod.job / name, (1, 1))
        pod.finish()
    assert seen_through_links(pod.run.results_folder) == {"b": (b"b" * 1_000_000, False)}


def test_a_link_to_a_data_set_brings_only_what_the_job_added(monkeypatch):
    write({"volume/data/old": "x"})
    eventually(
        lambda: write({"now": ""}) or os.path.getmtime("now") > os.path.getctime("volume/data/old")
    )
    pod = Pod(monkeypatch)
    (pod.job / "data").symlink_to(Path("volume/data").absolute())
    write({"data/index": "new"}, pod.job)
    pod.finish()
    assert list(seen_through_links(pod.run.results_folder)) == ["data/index"]


def test_the_agents_list_of_inputs_is_nothing_that_the_job_left(monkeypatch):
    pod = Pod(monkeypatch)
    write({"inputs.jsonl": "{}", "table.csv": "a,b"}, Path(pod.state.run_folder))
    assert pod.finish().left == {"../table.csv": 3}


def test_from_elsewhere_models_come_home_up_to_the_limit_and_the_rest_is_named(monkeypatch):
    pod = Pod(monkeypatch)
    monkeypatch.setattr(results, "MOST_FROM_ELSEWHERE", 100)
    made = {
        "small/model.safetensors": bytes(60),
        "small/config.json": "{}",
        "large/model.pt": bytes(101),
        "notes/table.csv": "a,b",
        ".cache/mine/model.pt": "abcd",
        ".cache/huggingface/hub/models--a--b/blobs/model.bin": "known",
        "base/model.bin": "fetch",
        "base/.cache/huggingface/download/model.bin.metadata": "etag",
        "env/pyvenv.cfg": "home",
        "env/lib/weights.pt": "installed",
        "tuned/.cache/huggingface/download/model.bin.metadata": "etag",
        "tuned/model.bin": "saved over",
    }
    write(made, Path.home())
    os.utime(Path.home() / "tuned/.cache/huggingface/download/model.bin.metadata", (1, 1))
    notes = pod.finish()
    assert set(seen_through_links(pod.run.results_folder)) == {
        "_elsewhere/home/small/model.safetensors",
        "_elsewhere/home/small/config.json",
        "_elsewhere/home/tuned/model.bin",
    }
    assert notes.left == {
        "~/large/model.pt": 101,
        "~/base/model.bin": 5,
        "~/.cache/mine/model.pt": 4,
        "~/notes/table.csv": 3,
    }
    assert not notes.only_results_left


@pytest.mark.parametrize(
    ("beside", "is_late", "are_the_only"),
    [
        ({"train.log": "text"}, False, True),
        ({"answers.csv": "text"}, False, False),
        ({"args.json": "{}", "metrics.csv": "loss"}, True, True),
        ({"../out/tok/tokenizer.model": "abc"}, True, True),
        ({"adapter.safetensors": bytes(100)}, True, False),
    ],
)
def test_what_excuses_leaving_a_large_model_behind(monkeypatch, beside, is_late, are_the_only):
    pod = Pod(monkeypatch)
    monkeypatch.setattr(results, "MOST_FROM_ELSEWHERE", 9999)
    write({**beside, "../out/model.pt": bytes(10_000)}, pod.job)
    started = time.time() - (3000 if is_late else 0)
    pod.state.update(job_started=started, since=started + 3600)
    assert pod.finish().only_results_left == are_the_only
    assert not pod.finish(any_size=True).left


@pytest.mark.parametrize(
    "saved",
    [
        ("model.safetensors", "modules.json", "1_Pooling/config.json", "labels.txt"),
        ("__0_0.distcp", ".metadata"),
        ("unet/weights.safetensors", "model_index.json", "tokenizer/merges.txt"),
    ],
)
def test_a_model_from_elsewhere_comes_with_all_that_loading_it_needs(monkeypatch, saved):
    pod = Pod(monkeypatch)
    write(dict.fromkeys(saved, "x"), pod.job.parent / "final")
    pod.finish()
    assert set(seen_through_links(pod.run.results_folder / "_elsewhere/parent/final")) == set(saved)


def test_data_beside_a_model_does_not_come_with_it(monkeypatch):
    pod = Pod(monkeypatch)
    data = [f"data/{n}.jpg" for n in range(300)]
    write(dict.fromkeys(["model.pt", "config.json", *data], "x"), pod.job.parent / "out")
    assert pod.finish().left == {"../out/": 300}
    assert len(seen_through_links(pod.run.results_folder)) == 2


def test_a_log_that_the_job_keeps_open_is_copied_but_no_other_open_file(monkeypatch):
    pod = Pod(monkeypatch)
    with (pod.job / "train.log").open("wb", 0) as log, (pod.job / "m.pt").open("wb", 0) as model:
        log.write(b"epoch 1\n"), model.write(b"half")
        pod.copies()._copy_results_so_far(ignore)
    assert seen_through_links(pod.run.results_folder) == {"train.log": (b"epoch 1\n", False)}


def test_a_large_model_on_a_network_volume_holds_no_pod_up(monkeypatch):
    pod = Pod(monkeypatch, lasting_volume=True)
    monkeypatch.setattr(results, "MOST_FROM_ELSEWHERE", 100)
    write({"../out/model.pt": bytes(101)}, pod.job)
    notes = pod.finish()
    assert (notes.only_results_left, notes.left) == (False, {"../out/model.pt": 101})


def test_a_data_set_does_not_hide_a_model(monkeypatch):
    pod = Pod(monkeypatch)
    monkeypatch.setattr(elsewhere, "MOST_LOOKED_AT", 5)
    write({f"../data/{n}.jpg": "x" for n in range(9)} | {"../out/model.pt": "w"}, pod.job)
    assert pod.finish().unsearched == [".."]
    assert list(seen_through_links(pod.run.results_folder)) == ["_elsewhere/parent/out/model.pt"]


@pytest.mark.parametrize(
    ("folder", "is_system"),
    [("/usr/lib", True), ("/usr/src/app", False), ("/var/tmp", False), ("/librispeech", False)],
)
def test_only_the_systems_own_folders_are_left_unsearched(folder, is_system):
    paths = (Path(folder), *Path(folder).parents)
    assert any(listing.is_kind("system", str(path)) for path in paths) == is_system


def test_pieces_that_overtake_each_other_arrive_whole_and_an_upload_resumes(tmp_path):
    content, chance = os.urandom(30_000_000), random.Random(0)
    write({"sent": content})
    calls, five_at_once = itertools.count(), threading.Barrier(5, timeout=60)

    class Link(Channel):
        def pieces_at_once(self):
            return 8

        def _exchange(self, verb, message):
            fields, data = protocol.unpack(message)
            if 0 < (number := next(calls)) <= 5:
                five_at_once.wait()
            time.sleep(chance.random() / 20)
            if number == 9:
                raise UnreachableError("cut")
            size = uploads.receive(str(tmp_path / "arrived"), fields["offset"], data, wait=0.5)
            return {"size": size, "takes_several": True}, b""

    link = Link(attempt_of().lease, Path())
    with pytest.raises(UnreachableError):
        link.upload("project", Path("sent"), ignore)
    assert 0 < len(part := (tmp_path / "arrived").read_bytes()) < len(content)
    assert content.startswith(part)
    assert link.upload("project", Path("sent"), ignore) == hashlib.sha256(content).hexdigest()
    assert (tmp_path / "arrived").read_bytes() == content
