"""Copying results home from a job that keeps changing them."""

import contextlib
import os
import random
import shutil
from pathlib import Path

import pytest

from podguard.pods.channel import UnreachableError
from podguard.supervisor import checkpoints, results
from podguard_entrypoint.agent import baseline, snapshots
from podguard_entrypoint.agent.saves import SaveTracker
from podguard_entrypoint.files.tree import silent
from tests.support import eventually, write
from tests.support.pods import Pod
from tests.support.rentals import last_checkpoint


def at_home(pod):
    found = seen_through_links(pod.run.results_folder, depth=8)
    return {name: content for name, (content, _) in found.items() if ".podguard/" not in name}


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
    pod.at_once, pod.piece_size = 1 + seed % 4, 40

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
            pod.copy_so_far()
    pod.end_the_job()
    for link in [path for path in pod.job.parent.rglob("*") if path.is_symlink()]:
        if leads_above(link, pod.job):  # as a moved link may; what lies there is the agent's
            link.unlink()
    pod.finish(), checkpoints.settle(pod.run)
    home = pod.run.results_folder
    assert all(Path(os.path.realpath(path)).is_relative_to(home) for path in home.rglob("*"))
    moved_away = seen_through_links(home / "_elsewhere/parent", depth=8)
    assert moved_away.items() <= seen_through_links(pod.job.parent, depth=8).items()
    own = {n: each for n, each in seen_through_links(home).items() if n[:11] != "_elsewhere/"}
    assert own == seen_through_links(pod.job)


@pytest.mark.parametrize("inner", ["best", "top"])  # before and after "runs"
def test_a_link_into_a_linked_folder_takes_no_files_out_of_it(inner, monkeypatch):
    pod = Pod(monkeypatch)
    write({"store/3/model.pt": "3", "store/log": "1"}, pod.job.parent)
    (pod.job / "runs").symlink_to("../store"), (pod.job / inner).symlink_to("runs/3")
    pod.finish()
    assert at_home(pod) == {"runs/3/model.pt": b"3", "runs/log": b"1", f"{inner}/model.pt": b"3"}


def test_a_link_comes_home_if_it_leads_to_the_jobs_folder_or_to_one_of_links_alone(monkeypatch):
    pod = Pod(monkeypatch)
    write({"blobs/ab12": "w"}, pod.job), (pod.job / "v3").mkdir()
    links = {"v3/model.pt": "../blobs/ab12", "latest": "v3", "here": "."}
    for name, target in links.items():
        (pod.job / name).symlink_to(target)
    pod.finish()
    assert (pod.run.results_folder / "here/latest/model.pt").read_text() == "w"


def test_a_renamed_file_does_not_travel_again(monkeypatch):
    pod = Pod(monkeypatch)
    write({"out/model.pt": bytes(4_000_000)}, pod.job)
    pod.copy_so_far()
    (pod.job / "out").rename(pod.job / "final")
    pod.finish()
    assert (list(at_home(pod)), pod.bytes_moved) == (["final/model.pt"], 4_000_000)


def test_of_a_file_that_grows_only_the_end_travels(monkeypatch):
    pod, shards = Pod(monkeypatch), [os.urandom(1_000_000) for _ in range(4)]
    with (pod.job / "preds").open("ab", 0) as file:
        for shard in shards:
            file.write(shard), pod.copy_so_far()
    pod.finish()
    assert (at_home(pod), pod.bytes_moved) == ({"preds": b"".join(shards)}, 4_000_000)


def test_a_file_with_the_inode_size_and_time_of_another_is_not_taken_for_it(monkeypatch):
    pod = Pod(monkeypatch)
    for name in "ab":
        if name == "b":
            (pod.job / "a").rename(pod.job / "b")  # as good as a reused inode
        (pod.job / name).write_bytes(name.encode() * 1_000_000)
        os.utime(pod.job / name, (1, 1))
        pod.copy_so_far()
    assert at_home(pod) == {"b": b"b" * 1_000_000}


def test_a_file_that_is_being_replaced_does_not_spoil_its_last_copy(monkeypatch):
    pod = Pod(monkeypatch)
    write({"model": "whole"}, pod.job)
    pod.copy_so_far()
    with (pod.job / "model").open("wb", 0) as model:
        model.write(b"ha"), pod.copy_so_far()
    assert at_home(pod) == {"model": b"whole"}


def test_a_copy_holds_what_was_listed_although_the_job_goes_on(monkeypatch):
    pod = Pod(monkeypatch)
    write({"rewritten": "1", "deleted": "1"}, pod.job)

    def go_on_after_the_listing():
        if pod.calls == 2:
            write({"rewritten": "22"}, pod.job), (pod.job / "deleted").unlink()

    pod.meanwhile = go_on_after_the_listing
    pod.copy_so_far()
    assert at_home(pod) == {"rewritten": b"1", "deleted": b"1"}


def test_a_result_that_the_user_deletes_at_home_comes_again(monkeypatch):
    pod = Pod(monkeypatch)
    write({"d/a": "1"}, pod.job)
    pod.copy_so_far()
    shutil.rmtree("outputs")
    pod.finish()
    assert at_home(pod) == {"d/a": b"1"}


@pytest.mark.parametrize("is_a_network_volume", [False, True])
def test_a_link_to_a_data_set_brings_only_what_the_job_added(monkeypatch, is_a_network_volume):
    write({"volume/data/old": "x"})
    pod = Pod(monkeypatch, lasting_volume=is_a_network_volume)
    os.utime(
        baseline.path_on_the_volume(pod.state), (0, os.path.getctime("volume/data/old") + 1e-4)
    )
    eventually(
        lambda: write({"now": ""}) or os.path.getmtime("now") > os.path.getctime("volume/data/old")
    )
    (pod.job / "data").symlink_to(Path("volume/data").absolute())
    write({"data/index": "new"}, pod.job)
    pod.finish()
    assert list(at_home(pod)) == ["data/index"]


def test_caches_software_and_pipes_are_no_results_and_caches_are_named(monkeypatch):
    pod = Pod(monkeypatch, cache=("data",))
    write({"a": "1", "data/b": "22", "tagged/CACHEDIR.TAG": "333", "__pycache__/c": "1"}, pod.job)
    write({"env/pyvenv.cfg": "1", "env/lib/d": "1", ".cache/torch/hub/e": "4444"}, Path.home())
    os.mkfifo(pod.job / "pipe")
    listing = pod.finish()
    assert (at_home(pod), listing.left) == ({"a": b"1"}, {})
    assert listing.caches == {"~/.cache/torch": 4, "tagged": 3, "data": 2}


def test_a_login_is_named_and_stays_in_the_pod(monkeypatch):
    pod = Pod(monkeypatch)
    logins = {".netrc": "machine a", ".kaggle/kaggle.json": '{"key": "0123456789abcdef0123"}'}
    logins |= {".config/gh/hosts.yml": "oauth_token: gho_0123456789abcdef", ".aws/config": "[a]"}
    write(
        {**logins, ".cache/mine/tokens.txt": "password\ncache_key: 0123456789abcdef"}, Path.home()
    )
    (pod.job / "link").symlink_to(Path.home() / ".netrc")
    assert set(pod.finish().left) == {f"~/{name}" for name in logins}
    assert list(at_home(pod)) == ["_elsewhere/home/.cache/mine/tokens.txt"]


@pytest.mark.parametrize("is_a_network_volume", [False, True])
def test_from_elsewhere_whole_folders_come_home_up_to_the_limit(monkeypatch, is_a_network_volume):
    pod = Pod(monkeypatch, lasting_volume=is_a_network_volume)
    monkeypatch.setattr(snapshots, "MOST_FROM_ELSEWHERE", 100)
    write({"own": bytes(200), "../a/b": bytes(60), "../c/d": bytes(100), "../c/e": "1"}, pod.job)
    listing, left = pod.finish(), {"../c/d": 100, "../c/e": 1}
    assert (set(at_home(pod)), listing.left) == ({"own", "_elsewhere/parent/a/b"}, left)
    assert listing.too_large == ({} if is_a_network_volume else left)
    assert not pod.finish(any_size=True).left


def test_a_checkpoint_that_is_overwritten_on_its_way_holds_no_other_file_up(monkeypatch):
    pod = Pod(monkeypatch, checkpoint_dir="ck")
    monkeypatch.setattr(snapshots, "_LARGEST_COPIED", 0)
    monkeypatch.setattr(SaveTracker, "_obstacle", lambda *_: None)
    write({"ck/model": "1", "log": "1"}, pod.job)
    pod.meanwhile = lambda: pod.calls == 2 and write({"ck/model": "22"}, pod.job)
    pod.copy_so_far()
    assert (at_home(pod), last_checkpoint(pod.run)) == ({"log": b"1"}, {})


def test_what_links_lead_to_counts_towards_the_limit_and_holds_no_pod(monkeypatch):
    write({f"volume/data/{number}": bytes(40) for number in range(9)})
    pod = Pod(monkeypatch)
    monkeypatch.setattr(snapshots, "MOST_FROM_ELSEWHERE", 100)
    for path in Path("volume/data").absolute().iterdir():
        (pod.job / path.name).symlink_to(path)
    assert (pod.finish().too_large, len(at_home(pod))) == ({}, 2)


def test_a_file_that_never_stops_growing_is_taken_as_it_is_and_named(monkeypatch):
    pod = Pod(monkeypatch)
    write({"model": "w", "log": "line\n"}, pod.job)

    def append():
        with (pod.job / "log").open("a") as log:
            log.write("line\n")

    pod.meanwhile = append
    _, collected = pod.copies().finish(silent, any_size=False)
    home = at_home(pod)
    assert (home["model"], set(home["log"].splitlines())) == (b"w", {b"line"})
    (warning,) = results._warnings(pod.run, collected)
    assert warning.startswith("log was still being written")
