"""A pod's real agent in this process, without a server, so that a test can act between requests."""

import json
import os
import threading
from pathlib import Path

from podguard.agent_client.channel import AgentError, Channel
from podguard.plumbing.clock import Timeouts
from podguard.records.spec import ResultOptions
from podguard.runs import copies
from podguard.service.launching import unplanned
from podguard_entrypoint.agent import baseline, protocol
from podguard_entrypoint.agent.output import Output
from podguard_entrypoint.agent.state import AgentState
from podguard_entrypoint.agent.verbs import Verbs
from podguard_entrypoint.agent.workflow import Workflow
from podguard_entrypoint.files.tree import BadPathError, silent

from .records import attempt_of


class Pod(Channel):
    def __init__(self, monkeypatch, **plan):
        super().__init__(attempt_of().lease, Path())
        monkeypatch.setenv("TMPDIR", os.path.abspath("tmp"))
        monkeypatch.setattr(copies, "Channel", lambda *_: self)
        os.makedirs("volume/.podguard/run/attempt-1")
        self.state = AgentState("volume/.podguard/run/attempt-1")
        self.state.update(plan=protocol.PodSettings(1, 1, 1, **plan))
        self.job = Path(self.state.job_folder)
        self.job.mkdir()
        baseline.record(self.state)
        output = Output(f"{self.state.folder}/output", self.state.changed)
        self._verbs = Verbs(self.state, output, Workflow(self.state, output))
        self.meanwhile, self.bytes_moved, self.at_once, self.calls = lambda: None, 0, 1, 0
        self.run = unplanned("run", "runpod", ResultOptions(os.path.abspath("outputs")))
        self._turn = threading.Lock()

    def pieces_at_once(self):
        return self.at_once

    def call(self, verb, data=b"", moved=0, **fields):
        with self._turn:
            self.calls += 1
            self.meanwhile()
        fields = json.loads(json.dumps(fields)) | ({"data": data} if data else {})
        try:
            answer, payload = getattr(self._verbs, verb)(**fields)
        except BadPathError as error:
            raise AgentError(str(error)) from None
        self.bytes_moved += moved + len(payload)
        return json.loads(json.dumps(answer)), payload

    def copies(self):
        """As a supervisor that has just taken the run up would make them."""
        return copies.Copies(self.run, attempt_of(), Timeouts())

    def copy_so_far(self):
        self.copies()._copy()

    def finish(self, any_size=False):
        self.meanwhile = lambda: None
        return self.copies().finish(silent, any_size=any_size)[0]
