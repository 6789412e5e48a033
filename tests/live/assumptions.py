"""Each function is an assumption, tried in this order. It holds if it returns something true."""

import os
import time

from podguard.providers.provider import PodState
from podguard_entrypoint.files.tree import Entry, Piece
from podguard_entrypoint.protocol import calls, messages, wire

from . import billing

LOG_LINE = "podguard-was-here"
OWN_POD = (
    "import os, sys; sys.path[0] = 'attempt-{}/agent.pyz'; "
    "from podguard_entrypoint import own_pod; own_pod.recognise(os.environ).termination.{}()"
)


def the_start_command_replaces_the_images_and_its_port_can_be_reached(pod):
    return pod.boots() == 1


def the_pod_is_listed_within_the_lag_that_we_allow(pod):
    def is_listed():
        return pod.attempt.lease.name in [each.name for each in pod.provider.pods()]

    return pod.soon(is_listed, pod.timeouts.listing_lag)


def a_running_container_can_be_told_from_a_pull(pod):
    return pod.reaches(PodState.RUNNING)


def the_key_can_read_the_pods_log(pod):
    pod.shell(f"echo {LOG_LINE} >>/proc/$PPID/fd/1")
    return pod.soon(lambda: LOG_LINE in pod.provider.logs(pod.id))


def the_balance_can_be_read(pod):
    return pod.provider.balance() is not None


def the_host_meets_the_cuda_floor_and_its_gpu_passes_the_first_gate(pod):
    report = pod.first_gate()
    has_the_level = report.survey.driver.cuda >= pod.attempt.lease.min_cuda
    return has_the_level and report.verdict in ("pass", "warn")


def the_largest_piece_gets_through(pod):
    piece = os.urandom(wire.MAX_PIECE)
    entry = Entry("piece", len(piece) + 1, version="1")  # so that it stays a part, with a size
    pod.channel.call(calls.Write(messages.PROJECT, [Piece(entry, 0, len(piece))], False, piece))
    return pod.channel.call(calls.Arrived(messages.PROJECT, [entry])).sizes == (len(piece),)


def a_container_that_exits_is_restarted_and_keeps_its_volume(pod):
    before = pod.boots()
    pod.shell("kill -9 $PPID", may_be_cut_off=True)
    return pod.soon(lambda: pod.boots() > before)


def the_pods_key_can_stop_it(pod):
    pod.shell(f'python3 -c "{OWN_POD.format(pod.attempt.number, "stop")}"', may_be_cut_off=True)
    return pod.reaches(PodState.STOPPED)


def the_log_of_a_stopped_pod_can_be_read(pod):
    return pod.soon(lambda: LOG_LINE in pod.provider.logs(pod.id), pod.timeouts.log)


def a_stopped_pod_starts_again_with_its_volume(pod):
    pod.provider.start(pod.id)
    return pod.reaches(PodState.RUNNING) and pod.soon(lambda: pod.boots() > 2)


def vasts_scheduled_call_stops_it_on_the_hour(pod):
    """The agent is called meanwhile, or the pod would end itself first."""
    wait = billing.schedule_a_stop(pod.provider, pod.id)
    print(f"Waiting up to {wait // 60} minutes for the scheduled call.", flush=True)
    has_stopped = pod.reaches(PodState.STOPPED, wait, meanwhile=pod.boots)
    if has_stopped:
        pod.provider.start(pod.id)
    return has_stopped and pod.reaches(PodState.RUNNING) and pod.soon(pod.boots)


def the_pods_key_can_delete_it_after_which_it_is_absent(pod):
    pod.shell(f'python3 -c "{OWN_POD.format(pod.attempt.number, "delete")}"', may_be_cut_off=True)
    return pod.soon(lambda: pod.provider.get(pod.id, urgent=True) is None)


def the_charge_is_close_to_our_estimate(pod):
    """Charges lag behind use, so this asks until they have caught up."""
    lease, charges = pod.attempt.lease, []
    estimate = pod.attempt.cost(time.time())

    def has_caught_up():
        charges.append(billing.charge_for(pod.provider, pod.id, lease.began))
        return charges[-1] is not None and billing.is_close(estimate, charges[-1])

    is_close = pod.soon_after_its_end(has_caught_up)
    charged = "nothing yet" if charges[-1:] in ([], [None]) else f"${charges[-1]:.4f}"
    print(f"We estimate ${estimate:.4f}; {pod.provider.title} has charged {charged}.", flush=True)
    return is_close


ALL = [item for item in list(vars().values()) if getattr(item, "__module__", None) == __name__]
ONLY_ON_VAST = [vasts_scheduled_call_stops_it_on_the_hour]
