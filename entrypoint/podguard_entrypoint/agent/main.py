"""Where the loader hands over to the agent."""

from __future__ import annotations

import base64
import os
import signal
import threading
from functools import partial
from typing import Callable, NoReturn

from ..container.process import act_as_init
from ..own_pod import SelfTermination
from ..protocol.messages import EXIT_NOTHING_LEFT, GRACE, AgentPhase, Ending
from . import deadlines, guest
from .handlers import Handlers
from .output import Output
from .server import BodyReader, Server
from .state import AgentState
from .workflow import Workflow

_TIME_TO_SAVE = 8.0


def main(setting: Callable[[str], str], read_body: BodyReader) -> NoReturn:
    """Be the agent, with the loader's ways to read a setting and the body of a request."""
    serve = partial(_serve, setting, read_body)
    if os.getpid() == 1:
        os._exit(act_as_init(serve)[0])
    serve()
    os._exit(0)


def _serve(setting: Callable[[str], str], read_body: BodyReader) -> None:
    # Only in a container is the first process our parent: ourselves as init, or the runtime's.
    state = AgentState(setting("DIR"), has_own_container=os.getppid() == 1 and not guest.folder())
    output = Output(os.path.join(state.folder, "output"), state.changed)
    workflow = Workflow(state, output)

    def has_saved() -> bool:
        order = workflow.transfers.order
        return bool(state.delivered if order and order.output else state.phase == AgentPhase.ENDED)

    def shut_down(number: int) -> None:
        """End the job and exit, as the container stops. A clean exit now is no finish."""
        with state.changed:
            if state.phase == AgentPhase.RUNNING:
                workflow.end_early(Ending.INTERRUPTED)
                state.changed.wait_for(has_saved, GRACE if guest.folder() else _TIME_TO_SAVE)
            state.release_room()
            state.update(stopping=True)
            os._exit(128 + number)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda n, _: threading.Thread(target=shut_down, args=(n,)).start())

    pem = os.path.join(state.folder, "tls.pem") if setting("TLS") else None
    handlers = Handlers(state, output, workflow)
    address = setting("SOCKET") or (setting("HOST"), int(setting("PORT")))
    server = Server(address, setting("SECRET"), pem, handlers, state.note_contact, read_body)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    termination = (
        SelfTermination.from_json(base64.b64decode(setting("ENDING")).decode())
        if setting("ENDING")
        else None
    )
    deadlines.enforce(state, workflow, float(setting("WAIT")), termination)
    if setting("SOCKET") and (state.dismissed or not state.holds_results):
        os._exit(EXIT_NOTHING_LEFT)
