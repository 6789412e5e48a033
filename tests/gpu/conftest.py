import os

import pytest

from tests.support import GUARD, ROOT
from tests.support.machines import all_gpus


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Keep the machine's variables and home, on which its torch and its choice of GPUs depend."""
    folders = [str(GUARD), str(ROOT / "entrypoint"), os.environ.get("PYTHONPATH")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, folders)))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def gpu():
    if not (gpus := all_gpus()):
        (pytest.fail if os.environ.get("TEST_NEEDS_GPU") else pytest.skip)("needs a GPU")
    return gpus[0]
