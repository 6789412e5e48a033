"""Telling a whole checkpoint from a save that is under way, or was cut short."""

import io
import json
import math
import os
import time
import zipfile

import pytest

from podguard_entrypoint.agent.saves import SaveTracker
from tests.support import eventually, write


def zipped():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as saved:
        saved.writestr("data", bytes(100))
    return buffer.getvalue()


ZIP = zipped()
HEADER = json.dumps({"__metadata__": {}, "w": {"data_offsets": [0, 100]}}).encode()
SAFETENSORS = len(HEADER).to_bytes(8, "little") + HEADER + bytes(100)
AT_REST = {"model": b"55", "optimiser": b"55"}


def tracker():
    """As the agent has it after a restart, or on the next pod."""
    folder = os.path.abspath("ck")
    return SaveTracker(lambda: folder, f"{folder}.json")


@pytest.fixture
def watch():
    started = []

    def start(files=AT_REST):
        write(files, "ck")
        started.append(tracker())
        started[-1].watch(lambda: None)
        return started[-1]

    yield start
    for each in started:
        each.stop(137, was_killed=True)


def names(paths):
    return {os.path.relpath(path, "ck") for path in paths}


def killed_after(running, last_save, *, while_writing=None):
    write(last_save, "ck")
    with open(f"ck/{while_writing}" if while_writing else os.devnull, "r+"):
        if while_writing:
            running.look()
        running.stop(137, was_killed=True)
    return tracker()


def test_a_file_that_is_open_for_writing_holds_the_copy_up(watch):
    running = watch({"state": "whole"})
    with open("ck/state", "w"):
        assert "state is open" in running.look().obstacle
    assert running.look().obstacle is None


@pytest.mark.parametrize(("name", "whole"), [("model.pt", ZIP), ("model.safetensors", SAFETENSORS)])
def test_a_file_that_its_format_shows_to_be_cut_short_does_too(watch, name, whole):
    running = watch({name: "earlier"})
    write({name: whole[:-30]}, "ck")
    assert f"{name} is cut short" in running.look().obstacle
    write({name: whole}, "ck")
    assert running.look().obstacle is None


def test_several_files_must_have_stood_still(watch):
    running = watch()
    write({"model": "6"}, "ck")
    assert "keeps changing" in running.look().obstacle
    eventually(lambda: running.look().obstacle is None)


@pytest.mark.parametrize("name", ["done.jsonl", "anything"])
def test_a_file_that_is_open_for_appending_is_taken_as_it_stands(watch, name):
    running = watch({})
    os.mkdir("ck")
    with open(f"ck/{name}", "ab", 0) as ledger:
        ledger.write(b"1\n")
        assert running.look().obstacle is None


def test_so_is_text_that_stays_open_across_a_save(watch):
    running = watch()
    with open("ck/history", "wb", 0) as log:
        log.write(b"epoch 1\n")
        assert "history is open" in running.look().obstacle
        write({"model": "6"}, "ck")
        eventually(lambda: log.write(b"more\n") and running.look().obstacle is None)


def test_but_not_another_ranks_shard(watch):
    running = watch()
    with open("ck/optimiser", "wb", 0) as shard:
        shard.write(b"\x80\x04\0\0")
        write({"model": "6"}, "ck")
        time.sleep(1.2)
        assert "optimiser is open" in running.look().obstacle


def test_a_file_that_is_opened_for_each_line_holds_nothing_up(watch):
    running = watch()

    def after_another_line():
        with open("ck/events", "ab") as log:
            log.write(b"\0event")
        return running.look().obstacle is None

    eventually(after_another_line)


@pytest.mark.parametrize("folders", [("", ""), ("step-500/", "step-1000/")])
def test_a_file_that_followed_in_the_last_save_is_waited_for(watch, folders):
    write({f"{folders[0]}model": "1", f"{folders[0]}optimiser": "1"}, "ck")
    os.utime(f"ck/{folders[0]}model", (0, time.time() - 5))
    running = watch({})
    write({f"{folders[1]}model": "22"}, "ck")
    eventually(lambda: "optimiser has yet to be saved" in (running.look().obstacle or ""))
    write({f"{folders[1]}optimiser": "22"}, "ck")
    eventually(lambda: running.look().obstacle is None, timeout=10)


def test_but_not_for_ever(watch):
    write({"last": "1", "best": "1"}, "ck")
    os.utime("ck/last", (0, time.time() - 0.7))
    running = watch({})
    write({"last": "22"}, "ck")
    eventually(lambda: running.look().obstacle is None, timeout=20)


@pytest.mark.parametrize(
    ("last_save", "unclosed"),
    [({"model.tmp": ZIP[:-9]}, None), ({"6/a": ZIP, "6/b": ZIP[:-9]}, None), ({"6": b"?"}, "6")],
)
def test_the_files_of_a_save_that_was_cut_short_are_known_afterwards(watch, last_save, unclosed):
    torn, was_in_place = killed_after(watch(), last_save, while_writing=unclosed).interrupted_save(
        math.inf
    )
    assert (names(torn), was_in_place) == (set(last_save), False)


def test_so_is_a_save_in_place(watch):
    after = killed_after(watch(), {"model": b"\0"}, while_writing="model")
    torn, was_in_place = after.interrupted_save(math.inf)
    assert (names(torn), was_in_place) == ({"model"}, True)


@pytest.mark.parametrize(
    ("last_save", "dead_by"),
    [({"model": ZIP, "state.json": b"{}"}, math.inf), ({"another-runs": ZIP[:-9]}, 0)],
)
def test_what_is_merely_new_or_not_the_jobs_is_no_part_of_it(watch, last_save, dead_by):
    assert killed_after(watch(), last_save).interrupted_save(dead_by) == ([], False)


@pytest.mark.parametrize(("content", "is_in_doubt"), [(ZIP, False), (b"?", True)])
def test_a_file_written_just_before_a_kill_is_in_doubt_unless_its_format_tells(
    watch, content, is_in_doubt
):
    assert bool(killed_after(watch(), {"model": content}).look().obstacle) == is_in_doubt


def test_a_save_is_trusted_once_it_has_come_to_rest(watch):
    watch()
    write({"model": "6"}, "ck")
    eventually(lambda: tracker().look().obstacle is None)


def test_or_once_the_job_has_exited_by_itself(watch):
    running = watch()
    write({"model": "6"}, "ck")
    running.stop(0, was_killed=False)
    assert tracker().look().obstacle is None


def test_but_not_if_it_failed_while_a_file_was_open_as_a_launcher_of_workers_does(watch):
    running = watch()
    with open("ck/model", "wb", 0) as shard:
        shard.write(b"\0")
        running.look()
    running.stop(1, was_killed=False)
    assert "model" in tracker().look().obstacle


def test_a_new_numbered_folder_needs_all_that_the_last_one_has(watch):
    running = watch({"step-1/model": "1", "step-1/optimiser": "1"})
    write({"step-2/model": "2"}, "ck")
    eventually(lambda: "optimiser has yet to be saved" in (running.look().obstacle or ""))
