"""A pod's real agent in this process, without a server, so that a test can act between requests."""

import os
import threading
from pathlib import Path

from podguard.model.request import Request
from podguard.pods.channel import AgentError, Channel
from podguard.service.launch import unplanned
from podguard.supervisor import results as copies
from podguard.system.clock import Timeouts
from podguard_entrypoint.agent import baseline
from podguard_entrypoint.agent.handlers import Handlers
from podguard_entrypoint.agent.output import Output
from podguard_entrypoint.agent.state import AgentState
from podguard_entrypoint.agent.workflow import Workflow
from podguard_entrypoint.files.tree import BadPathError, silent
from podguard_entrypoint.protocol import messages, wire

from .records import attempt_of


class Pod(Channel):
    def __init__(self, monkeypatch, **settings):
        super().__init__(attempt_of().lease, Path())
        monkeypatch.setenv("TMPDIR", os.path.abspath("tmp"))
        monkeypatch.setattr(copies, "Channel", lambda *_: self)
        os.makedirs("volume/.podguard/run/attempt-1")
        self.state = AgentState("volume/.podguard/run/attempt-1")
        self.state.update(settings=messages.PodSettings(1, 1, 1, **settings))
        self.job = Path(self.state.job_folder)
        self.job.mkdir()
        baseline.record(self.state)
        output = Output(f"{self.state.folder}/output", self.state.changed)
        self._handlers = Handlers(self.state, output, Workflow(self.state, output))
        self.meanwhile, self.bytes_moved, self.at_once, self.calls = lambda: None, 0, 1, 0
        self.run = unplanned("run", Request())
        self._turn = threading.Lock()

    def pieces_at_once(self):
        return self.at_once

    def call(self, call, moved=0):
        with self._turn:
            self.calls += 1
            self.meanwhile()
        try:
            answer = wire.pack(self._handlers.answer(wire.unpack(type(call), wire.pack(call))))
        except BadPathError as error:
            raise AgentError(str(error)) from None
        self.bytes_moved += moved + len(answer.partition(b"\n")[2])
        return call.read_answer(answer)

    def copies(self):
        """As a supervisor that has just taken the run up would make them."""
        return copies.Copies(self.run, attempt_of(), Timeouts())

    def copy_so_far(self):
        self.copies()._copy()

    def end_the_job(self):
        with self._turn:  # a request that was given up may still be under way
            self.meanwhile = lambda: None

    def finish(self, any_size=False):
        self.end_the_job()
        return self.copies().finish(silent, any_size=any_size)[0]
