"""What every `Tree` must do: a folder, a pod, a real bucket, and a disk that ignores case."""

import os
import random
import stat
import time
from pathlib import Path

import pytest

from podguard.pods.channel import AgentError, UnreachableError
from podguard.pods.pod_tree import PodTree
from podguard_entrypoint.files.access import Access
from podguard_entrypoint.files.bucket import BucketTree
from podguard_entrypoint.files.local import LocalTree, entry_at, walk
from podguard_entrypoint.files.names import fitted
from podguard_entrypoint.files.s3 import S3Client
from podguard_entrypoint.files.tree import BadPathError, Entry, sync
from podguard_entrypoint.protocol.messages import PROJECT
from tests.support import buckets, write
from tests.support.disks import memory_stick
from tests.support.pods import Pod

HEAVY = [pytest.param(name, marks=pytest.mark.heavy) for name in ("bucket", "exfat")]


@pytest.fixture(params=["folder", "pod", *HEAVY])
def opened(request, monkeypatch):
    """Return a function that opens the tree anew, as another process would."""
    if request.param == "pod":
        pod = Pod(monkeypatch)
        yield lambda: PodTree(pod, PROJECT)
    elif request.param == "bucket":
        folder = request.getfixturevalue("bucket")
        client = S3Client(Access(buckets.KEY, buckets.SECRET, endpoint=folder.gateway.url), 30)
        yield lambda: BucketTree(client, folder.url, "journal")
    elif request.param == "exfat":
        with memory_stick(os.path.abspath("tree")):
            yield local
    else:
        yield local


def local(root="tree"):
    return LocalTree(root, f"{root}/.podguard/arriving", f"{root}.journal")


def entries_of(files):
    write(files, "source")
    return [entry for entry in walk(os.path.abspath("source")) if entry.name in files]


def read_back(tree, entries):
    def path_of(name):
        is_a_pod = isinstance(tree, PodTree)
        return os.path.abspath(f"volume/.podguard/run/job/{name}") if is_a_pod else there[name].path

    there = tree.list()
    wanted = [e._replace(path=path_of(e.name), expected="") for e in entries if e.is_file]
    assert sync(wanted, local("back"), source=tree) == set()
    return {entry.name: Path("back", entry.name).read_bytes() for entry in wanted}


def test_files_come_back_as_they_were(opened):
    files = {"a": b"1", "d e/é/f+g": b"2", "empty": b"", "large": os.urandom(20_000_000)}
    sync(entries := entries_of(files), opened())
    assert read_back(opened(), entries) == files


def test_times_and_modes_survive_the_way_there_and_back(opened):
    write({"script": "#!", "secret": "s"}, "source")
    os.chmod("source/script", 0o755), os.chmod("source/secret", 0o600)
    os.utime("source/script", ns=(0, 1_500_000_000_123_456_789))
    sync(entries := list(walk(os.path.abspath("source"))), opened())
    read_back(opened(), entries)
    assert [e[:4] for e in walk("back") if e.is_file] == [entry[:4] for entry in entries]


def test_what_a_tree_has_does_not_travel_again(opened):
    sync(entries := entries_of({"same": "1", "edited": "1"}), opened())
    edited = entries_of({"edited": "22"})
    totals = []
    sync([entries[1]._replace(path="gone"), *edited], opened(), lambda _, n: totals.append(n))
    assert set(totals) == {2}
    assert read_back(opened(), [entries[1], *edited]) == {"same": b"1", "edited": b"22"}


def test_pruning_removes_what_is_no_longer_listed(opened):
    entries = entries_of({"a": "1", "d/b": "2"})
    sync(entries, opened())
    sync(entries[:1], opened(), prune=True)
    assert list(opened().list()) == ["a"]


def test_a_file_and_a_folder_can_take_each_others_place(opened):
    (entry,) = entries_of({"f": "1"})
    for name in ("a", "a/b", "a"):
        sync([entry._replace(name=name)], opened(), prune=True)
        assert list(opened().list()) == [name]


def test_a_file_that_changes_on_the_way_is_named_and_does_not_count_as_there(opened):
    entries = entries_of({"changing": "1", "still": "1"})
    write({"changing": "22"}, "source")
    assert sync(entries, opened()) == {"changing"}
    assert opened().list().get("changing", Entry("")).version != entries[0].version


def test_no_file_is_lost_to_a_name_that_the_tree_cannot_hold(opened):
    names = ["W.npy", "w.npy", "Out", "out/a", "a\\b", "a%5Cb", "12:30?", "caf\udce9", "a\nb"]
    names += [".podguard/report.json", "x" * 255, "/".join(["y" * 200] * 6)]
    entries = entries_of({name: str(number) for number, name in enumerate(names)})
    pairs = fitted(entries, opened())
    sync([entry for _, entry in pairs], opened())
    back = read_back(opened(), [entry for _, entry in pairs])
    assert {name: back[entry.name] for name, entry in pairs} == {
        name: str(number).encode() for number, name in enumerate(names)
    }


def test_what_a_link_leads_to_can_be_read_under_the_links_name(opened):
    write({"step-9/w": "9"}, "source")
    os.symlink("step-9", "source/best"), os.symlink("best/../step-9/w", "source/last")
    tree, entries = (
        opened(),
        [e for _, e in fitted(list(walk(os.path.abspath("source"))), opened())],
    )
    sync(entries, tree)
    read_back(opened(), entries)
    sync([entry for entry in entries if not entry.is_file], local("back"))
    assert [Path("back", name).read_text() for name in ("best/w", "last")] == ["9", "9"]


@pytest.mark.parametrize("opened", ["folder", "pod"], indirect=True)
@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "{here}/escaped", "up/escaped"])
def test_nothing_is_written_outside_the_tree(opened, name):
    (entry,) = entries_of({"f": "1"})
    for root in ("tree", "volume/.podguard/run/job"):
        os.makedirs(root, exist_ok=True), os.symlink(os.getcwd(), f"{root}/up")
    with pytest.raises((BadPathError, AgentError), match="outside"):
        sync([entry._replace(name=name.format(here=os.getcwd()))], opened())
    assert list(Path().glob("**/escaped")) == []


def test_a_file_replaces_a_link_and_is_not_written_through_it():
    (entry,) = entries_of({"f": "1"})
    sync([Entry("f", mode=stat.S_IFLNK, link="../escaped", version="link")], local())
    sync([entry], local())
    assert (Path("escaped").exists(), Path("tree/f").is_symlink()) == (False, False)


@pytest.mark.parametrize("target", ["..", "/etc", "self/../.."])
def test_a_link_that_leads_outside_does_not_come_home(target):
    assert fitted([Entry("link", mode=stat.S_IFLNK, link=target)], local()) == []


def test_a_piece_may_come_twice_but_never_after_a_gap():
    tree, entry = local(), Entry("f", size=5, version="1")
    pieces = [(0, b"ab"), (2, b"c"), (2, b"c"), (4, b"e"), (3, b"de"), (3, b"de")]
    assert [tree.receive(entry, *piece) for piece in pieces] == [True] * 3 + [False, True, True]
    assert Path("tree/f").read_bytes() == b"abcde"


def test_a_file_from_memory_arrives_whole_and_replaces_the_last(monkeypatch):
    tree = PodTree(Pod(monkeypatch), PROJECT)
    for content in (os.urandom(10_000_000), b"short"):
        tree.save("file", content)
        assert Path("volume/.podguard/run/job/file").read_bytes() == content


def test_small_files_travel_together(monkeypatch):
    pod = Pod(monkeypatch)
    sync(entries_of({str(number): "x" for number in range(900)}), PodTree(pod, PROJECT))
    assert pod.calls <= 3


@pytest.mark.parametrize("is_upwards", [True, False])
def test_pieces_that_overtake_each_other_arrive_whole_and_a_transfer_resumes(
    monkeypatch, is_upwards
):
    pod, chance, content = Pod(monkeypatch), random.Random(0), os.urandom(10_000_000)
    entries, call = entries_of({"f": content}), pod.call
    ends = (PodTree(pod, PROJECT), None) if is_upwards else (local(), PodTree(pod))

    def unevenly(*arguments, **fields):
        time.sleep(chance.random() / 20)
        return call(*arguments, **fields)

    def cut(done, _total):
        if done > 6_000_000:
            raise UnreachableError

    pod.call, pod.at_once = unevenly, 8
    with pytest.raises(UnreachableError):
        sync(entries, ends[0], cut, source=ends[1])
    sync(entries, ends[0], source=ends[1])
    assert Path(pod.job if is_upwards else "tree", "f").read_bytes() == content
    assert pod.bytes_moved < 13_000_000


def test_a_link_that_is_replaced_while_it_is_listed_counts_as_what_is_there_now():
    os.symlink("elsewhere", "name")
    of_the_link = os.lstat("name")
    os.unlink("name")
    write({"name": "content"})
    entry = entry_at("name", "name", of_the_link)
    assert (entry.is_file, entry.link, entry.size) == (True, None, 7)
