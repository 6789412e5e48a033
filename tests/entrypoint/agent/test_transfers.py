"""When tries against a bucket count as progress, and when as a failure."""

import pytest

from podguard_entrypoint.agent import clock
from podguard_entrypoint.agent.buckets.transfers import TransferError, Transfers
from podguard_entrypoint.agent.state import AgentState
from podguard_entrypoint.files.access import Access
from podguard_entrypoint.protocol.buckets import BucketOrder


class Tries:
    """Transfers whose child says what the test wants, and takes a minute for each message."""

    def __init__(self, monkeypatch, folder):
        self.now, self.messages = 0, []
        monkeypatch.setattr(clock, "now", lambda: self.now)
        monkeypatch.setattr("time.sleep", lambda _: None)
        self.transfers = Transfers(AgentState(str(folder)))
        self.transfers.accept(BucketOrder(Access(), "", (), patience=120))
        monkeypatch.setattr(self.transfers, "_start", lambda *_: self)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def receive(self, _):
        self.now += 60
        return {"total": 3, **self.messages.pop(0)}

    def fail_after(self, *counts):
        self.messages = [*({"done": n} for n in counts), {"done": counts[-1], "error": "cut"}]
        self.transfers.begin("results")
        with pytest.raises(TransferError) as raised:
            self.transfers.run("send_files", {}, lambda: True)
        self.transfers.pause_after(raised.value)
        return self.transfers.has_stalled


def test_a_large_file_may_begin_anew_but_not_for_ever(monkeypatch, tmp_path):
    tries = Tries(monkeypatch, tmp_path)
    assert [tries.fail_after(1, 2, 3) for _ in range(4)] == [False, False, False, True]


def test_waiting_for_the_store_is_progress_but_only_in_the_first_try(monkeypatch, tmp_path):
    tries, stalls = Tries(monkeypatch, tmp_path), []
    for _ in range(2):
        tries.messages = [*[{"done": 0, "wait": None}] * 5, {"done": 0, "error": "late"}]
        tries.transfers.begin("results")
        with pytest.raises(TransferError) as raised:
            tries.transfers.run("send_files", {}, lambda: True)
        tries.transfers.pause_after(raised.value)
        stalls.append(tries.transfers.has_stalled)
    assert stalls == [False, True]


def test_a_try_that_had_nothing_to_send_does_not_cure_a_failure(monkeypatch, tmp_path):
    tries = Tries(monkeypatch, tmp_path)
    assert tries.fail_after(0, 0)
    tries.transfers.begin("results")
    tries.transfers.settle()
    assert (tries.transfers.status().problem, tries.transfers.has_stalled) == ("cut", True)
    tries.messages = [{"done": 0, "result": []}]
    tries.transfers.run("send_files", {}, lambda: True)
    tries.transfers.settle()
    assert (tries.transfers.status().problem, tries.transfers.has_stalled) == (None, False)
