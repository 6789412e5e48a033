"""What the agent does by its own clocks."""

import os
import threading

from podguard_entrypoint.agent import deadlines
from podguard_entrypoint.agent.output import Output
from podguard_entrypoint.agent.state import AgentState
from podguard_entrypoint.agent.workflow import Workflow
from podguard_entrypoint.protocol.messages import AgentPhase, PodSettings, Usage


def test_a_dev_pod_that_is_still_beyond_its_idle_timeout_leaves_once_dismissed():
    """An open session keeps such a pod running, and it has no job that could be ended."""
    os.makedirs("run/attempt-1")
    state = AgentState("run/attempt-1")
    settings = PodSettings(timeout=3600, setup_timeout=3600, linger=3600, idle_timeout=1)
    state.update(settings=settings, phase=AgentPhase.RUNNING, usage=Usage(still_for=2))
    arguments = (state, Workflow(state, Output("output", state.changed)), 3600, None)
    watching = threading.Thread(target=deadlines.enforce, args=arguments, daemon=True)
    watching.start()
    watching.join(1)
    assert watching.is_alive()
    state.update(dismissed=True)
    watching.join(30)
    assert not watching.is_alive()
