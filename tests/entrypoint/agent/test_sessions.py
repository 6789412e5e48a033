"""Commands that users run beside the job."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from podguard_entrypoint.agent.handlers import Handlers
from podguard_entrypoint.agent.output import Output
from podguard_entrypoint.agent.sessions import LateWrites
from podguard_entrypoint.agent.state import AgentState
from podguard_entrypoint.agent.workflow import Workflow
from podguard_entrypoint.protocol import calls
from podguard_entrypoint.protocol.messages import JobOrder


def test_a_start_that_is_repeated_while_the_disk_is_read_runs_the_command_once(monkeypatch):
    monkeypatch.setattr(LateWrites, "prepare", lambda _: time.sleep(0.3))
    os.makedirs("run/attempt-1")
    state = AgentState("run/attempt-1")
    output = Output("output", state.changed)
    handlers = Handlers(state, output, Workflow(state, output))
    job = JobOrder(
        "run", 1, ["sh", "-c", 'echo ran >> "$0"; sleep 0.3', os.path.abspath("log")], {}
    )
    start = calls.ExecStart("session", job, interactive=False, terminal=None)
    with ThreadPoolExecutor() as pool:
        list(pool.map(handlers.answer, [start, start]))
    while handlers.answer(calls.ExecRead("session", 0)).exit_code is None:
        pass
    assert Path("log").read_text() == "ran\n"
