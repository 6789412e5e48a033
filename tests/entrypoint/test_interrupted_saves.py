"""What becomes of a checkpoint folder whose job died in the middle of a save."""

import io
import tarfile
import zipfile
from pathlib import Path

import pytest

from podguard_entrypoint.agent.interrupted_saves import Witness
from tests.support import eventually, write


def zipped():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as saved:
        saved.writestr("data", "")
    return buffer.getvalue()


def files_in(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


ZIP = zipped()
COPY = {"model": b"1", "optimiser": b"1"}
AT_REST = {"model": b"55", "optimiser": b"55"}


@pytest.mark.parametrize(
    ("last_save", "recovered", "set_aside"),
    [
        ({}, AT_REST, {}),
        ({"model": ZIP}, {**AT_REST, "model": ZIP}, {}),
        ({"model.tmp": ZIP[:-9]}, AT_REST, {"model.tmp": ZIP[:-9]}),
        ({"6/a": ZIP, "6/b": b"?"}, AT_REST, {"6/a": ZIP, "6/b": b"?"}),
        ({"model": b"?"}, COPY, {**AT_REST, "model": b"?"}),
    ],
    ids=["none", "plainly whole", "to a temporary name", "to a new folder", "in place"],
)
def test_the_newest_whole_checkpoint_is_recovered_and_nothing_deleted(
    last_save, recovered, set_aside
):
    write(COPY, "copy")
    with tarfile.open("copy.tar", "w") as archive:
        for name in COPY:
            archive.add(f"copy/{name}", name)
    write(AT_REST, "folder")
    Witness("folder", ".").watch(is_over=lambda: True)
    write(last_save, "folder")
    assert Witness("folder", ".").recover("copy.tar", "aside") == bool(set_aside)
    assert (files_in("folder"), files_in("aside")) == (recovered, set_aside)
    assert not Path("folder/6").exists()


def test_without_a_copy_a_doubtful_checkpoint_is_better_than_none():
    write(AT_REST, "folder")
    Witness("folder", ".").watch(is_over=lambda: True)
    write({"model": "?"}, "folder")
    assert not Witness("folder", ".").recover(None, "aside")
    assert files_in("folder") == {**AT_REST, "model": b"?"}


def test_a_save_is_trusted_once_it_has_come_to_rest():
    witness, over = Witness("folder", "."), []
    witness.watch(is_over=lambda: bool(over))
    write(AT_REST, "folder")
    assert witness.doubtful()
    eventually(lambda: not witness.doubtful())
    over.append(True)
