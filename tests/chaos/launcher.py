"""The launcher's side, in processes of its own, with its waits shortened and a kill at one step."""

import contextlib
import itertools
import os
import random
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

from podguard import providers
from podguard.cli.dev import dev as dev_command
from podguard.cli.request_options import given_in
from podguard.job.buckets import proof as _proving  # noqa: F401
from podguard.model import run_files
from podguard.model.offer import Endpoint
from podguard.model.plan import NewLimits
from podguard.model.store import Store
from podguard.pods.pod import Accounts
from podguard.providers.machines import link
from podguard.providers.runpod import provider as _runpod  # noqa: F401  # loaded before the forks
from podguard.providers.vast import provider as _vast  # noqa: F401
from podguard.service import dev, extension, launch, watchers
from podguard.service.runs import command_in
from podguard.service.sweep import sweep
from podguard.supervisor import emergency, kept_pods, late_pods, loop, ownership
from podguard.supervisor.group import Group
from podguard.system import documents, transport
from podguard.system.clock import Clock, Timeouts
from podguard.system.database import StoreError
from podguard_entrypoint.errors import PodguardError
from podguard_entrypoint.files import s3 as _s3  # noqa: F401
from tests.support import conformance
from tests.support.disks import fill
from tests.support.plans import quote_for
from tests.support.records import attempt_of, run_of

from .safeguards import switch_off

RUN_ID, KEEPER, RIVAL = "c4a05000", "4ee9e400", "41fa1000"
DEAF = "deaf"
TIMEOUTS = replace(Timeouts().scaled(0.025), bucket=12)  # a transfer's process has to start

# Every process of a schedule is forked from one that has imported this, and so starts warm.
_SAMPLE = replace(run_of(), attempts=[attempt_of()])
documents.loads(type(_SAMPLE), documents.dumps(_SAMPLE))


def plan(folder, env, safeguard, arguments, run_id=RUN_ID):
    _enter(folder, env, safeguard)
    store = Store()
    launch.commit(quote_for(arguments, store), store, run_id)


def plan_a_dev_pod(folder, env, safeguard, arguments):
    _enter(folder, env, safeguard)
    asked = dev.settings_for(given_in(dev_command.make_context("dev", arguments)))
    launch.commit(launch.quote_for(asked.request, Store()), Store(), RUN_ID)


def work_in_each_dev_pod(folder, env, safeguard):
    """Be a user who sends a change, starts the job, and leaves."""
    _enter(folder, env, safeguard)
    options = "stdout=s.DEVNULL, stderr=s.DEVNULL, start_new_session=True"
    start = f"import subprocess as s; s.Popen(['python', 'job.py'], {options})"
    (folder / "project/edited.txt").write_text("new")
    used = set()
    while True:
        time.sleep(0.1)
        with contextlib.suppress(PodguardError, OSError):
            run = Store().find(RUN_ID)
            if len(run.attempts) not in used and dev.is_open(run):
                dev.send_changes(run, lambda *_: None)
                used.add(len(run.attempts))
                command_in(run, ["python", "-c", start]).start(interactive=False, terminal=None)


def extend(folder, env, safeguard, run_id):
    """Be `podguard extend`, but leave the starting of supervisors to the schedule."""
    _enter(folder, env, safeguard)
    with contextlib.suppress(PodguardError):
        store = Store()
        if run_id == KEEPER:
            extension.extend(store, store.find(KEEPER), NewLimits(keep=3))
        else:
            extension.request(store, store.find_run_or_batch(run_id), NewLimits(timeout=3600))


def start_a_foreign_pod(folder, env, safeguard, host):
    """Be another launcher of the same user's, whose pod has one of the host's GPUs."""
    _enter(folder, env, safeguard)
    provider = providers.connect(Endpoint("ssh", host))
    provider.create(conformance.request_for(provider, ""))


def run_another(folder, env, safeguard, run_id):
    """Drive a run until it has ended, and leave any pod that it keeps to itself."""
    _enter(folder, env, safeguard)
    while Store().find(run_id).state != "ended":
        ownership.reopen(Store(), run_id)
        context = loop.own(run_id, Accounts(Clock(), TIMEOUTS), Group())
        if context and context.run.state == "ended":  # as its supervisor would
            late_pods.delete_until_overdue(context)


def end_the_keepers_pod(folder, env, safeguard, at_once):
    _enter(folder, env, safeguard)
    if at_once:
        kept_pods.delete(Store(), KEEPER, Accounts(Clock(), TIMEOUTS))
    else:
        loop.supervise(KEEPER, Clock(), TIMEOUTS)


def write_with_exec(folder, env, safeguard, run_id, job):
    """Be a user's `exec`, which notes in the diary that it has written."""
    _enter(folder, env, safeguard)
    pod = "${RUNPOD_POD_ID:-$CONTAINER_ID}"
    script = f"printf exec > by-exec && echo exec {job} {pod} >> {folder}/diary"
    with contextlib.suppress(PodguardError):
        command = command_in(Store().find(run_id), ["sh", "-c", script])
        command.start(interactive=False, terminal=None)
        command.show_output(SimpleNamespace(has_reader=True, output=print))


def supervise(folder, env, safeguard, steps):
    """Be the supervisor that `attach` would start. `steps` says what happens at which step."""
    _enter(folder, env, safeguard)
    _lose_news_of_the_finish(while_exists=folder / DEAF)
    try:
        batch = Store().batch(RUN_ID)
        if batch:
            watchers.reopen(Store(), batch)
        else:
            ownership.reopen(Store(), RUN_ID)
        _count_steps(steps, folder / "state")
        loop.supervise(RUN_ID, Clock(), TIMEOUTS)
    except StoreError as error:
        sys.exit(str(error))


def end_bills(folder, env, safeguard, cancels):
    """Be the `cancel` or `sweep` of a user whose disk is full."""
    _enter(folder, env, safeguard)
    for run in emergency.unfinished():
        if cancels:
            run_files.note_cancel(run.batch or run.id, discard=False)
            emergency.cancel(run, Accounts(Clock(), TIMEOUTS), discard=False)
        else:
            emergency.end_bill(run, Accounts(Clock(), TIMEOUTS))


def tidy_up(folder, env, safeguard):
    _enter(folder, env, safeguard)
    list(sweep(Store(), Accounts(Clock(), TIMEOUTS)))


def _enter(folder, env, safeguard):
    os.chdir(folder / "project")
    os.environ.update(env)
    sys.stdout = sys.stderr = (folder / "launcher.log").open("a", buffering=1)
    switch_off(safeguard)


def _lose_news_of_the_finish(while_exists):
    request = transport.request

    def lossy(method, url, **options):
        is_deaf = while_exists.exists()
        response = request(method, url, **options)
        if is_deaf and url.endswith("/status") and b'"ending": "finished"' in response.data:
            raise transport.NoAnswerError("the answer was lost")
        return response

    transport.request = lossy


def _count_steps(at, state):
    """A step is the moment before or after a write to the store, or a request that acts."""
    count = itertools.count(1)

    def step():
        thread = threading.current_thread()
        if thread is not threading.main_thread() and not thread.name.startswith(RUN_ID):
            return
        steps = next(count)
        if steps == at.get("cancel"):
            try:
                Store().request_cancel(RUN_ID, signal.SIGTERM)
            except StoreError:
                run_files.note_cancel(RUN_ID, discard=False)
        if steps == at.get("take the reserve"):
            (state / "reserve").unlink()
        if steps == at.get("fill the disk"):
            fill(state)
        if steps in at.get("cut", ()):  # before, in or after the next call
            threading.Timer(random.choice([0, 0.002, 0.01, 0.05]), _cut_connections).start()
        if steps == at.get("kill"):
            os.kill(os.getpid(), signal.SIGKILL)

    def counted(function, counts=lambda *_: True):
        def wrapper(*arguments, **options):
            if not counts(*arguments):
                return function(*arguments, **options)
            step()
            try:
                return function(*arguments, **options)
            finally:
                step()

        return wrapper

    Store.save, Store.save_batch = counted(Store.save), counted(Store.save_batch)
    Store.change_idle = counted(Store.change_idle)
    transport.request = counted(transport.request, lambda _, url: not url.endswith("/status"))
    link.Link.call = counted(
        link.Link.call, lambda _, call, *__: not getattr(call, "path", "").endswith("/status")
    )


def _cut_connections():
    """Kill each `ssh` that this process has started, with its proxy."""
    for pid in subprocess.getoutput(f"pgrep -x -P {os.getpid()} ssh").split():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(int(pid), signal.SIGKILL)
