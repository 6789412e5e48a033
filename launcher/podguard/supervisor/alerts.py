"""Follows what a running job uses: shows it, stores it, and alerts the user to waste."""

from __future__ import annotations

from collections.abc import Iterator

from podguard_entrypoint import durations
from podguard_entrypoint.protocol.messages import Usage, warning_time

from ..system.units import at_price, counted, size
from . import events
from .context import AttemptContext
from .reports import post_alert

_LOW_PERCENT = 25
_NEARLY_FULL_SHARE, _NEARLY_FULL_BYTES = 0.1, 5e9
_SAVES_PER_PROVIDER_POLL = 3
_TIME_FOR_A_READING = 60


def at_the_moment(usage: Usage, *, briefly: bool = False) -> str:
    parts = (
        usage.gpu_percent is not None and f"GPU {usage.gpu_percent:.0f}%",
        usage.gpu_memory and f"{size(usage.gpu_memory)} VRAM",
        not briefly and usage.watts and f"{usage.watts:.0f} W",
        usage.cpus is not None and f"{usage.cpus:.1f} CPUs",
        usage.ram and f"{size(usage.ram)} RAM",
        not briefly and usage.disk_free is not None and f"{size(usage.disk_free)} of disk free",
    )
    return ", ".join(part for part in parts if isinstance(part, str))


class JobWatch:
    def __init__(self, context: AttemptContext) -> None:
        self._context = context
        self._next_save = 0.0

    def note(self, usage: Usage, *, has_ended: bool) -> None:
        context, now = self._context, self._context.clock.awake()
        context.report(events.UsageSampled(usage), save=False)
        for kind, text in self._alerts(usage, has_ended=has_ended):
            if kind not in context.attempt.alerts:
                self.alert(kind, text)
        is_unread = usage.mean_gpu_percent is None and usage.seconds > _TIME_FOR_A_READING
        if is_unread and context.request.idle_timeout:
            text = "This GPU's use cannot be read, so --idle-timeout spares a job that has it open."
            context.say_once("gpu-unread", text)
        if now >= self._next_save and not has_ended:
            self._next_save = now + context.timeouts.provider_poll / _SAVES_PER_PROVIDER_POLL
            context.save()

    def _alerts(self, usage: Usage, *, has_ended: bool) -> Iterator[tuple[str, str]]:
        if usage.new_ecc_errors:
            errors = counted(int(usage.new_ecc_errors), "uncorrected ECC error")
            yield "ecc-errors", f"The GPU has had {errors} under the job; check its results."
        if has_ended:
            return
        run, free = self._context.run, usage.disk_free
        limit = min((usage.disk_size or 0) * _NEARLY_FULL_SHARE, _NEARLY_FULL_BYTES)
        if free is not None and free < limit:
            text = f"The pod's disk is nearly full: {size(free)} is free."
            yield "disk-nearly-full", f"{text} `podguard exec {run.id} -- CMD` can make room."
        if not (usage.still_for or usage.spinning_for):
            yield from self._limits_that_are_near()
        if run.request.is_dev:  # whose GPU rests while its user thinks
            return
        idle_timeout, long = run.request.idle_timeout, self._context.timeouts.idle_gpu
        paid = at_price(self._context.lease.price)
        if max(usage.still_for, usage.spinning_for) >= min(long, (idle_timeout or 2 * long) / 2):
            yield "job-idle", f"{_describe_hang(usage)}{paid}. {self._way_to_end(usage)}"
        elif usage.gpu_idle_for >= long:
            text = f"The GPU has been idle for {durations.show(usage.gpu_idle_for)}{paid}"
            yield "gpu-idle", f"{text}, while the job does other work."
        elif usage.seconds >= 2 * long and 0 < (usage.mean_gpu_percent or 0) < _LOW_PERCENT:
            text = f"The GPU has been busy only {usage.mean_gpu_percent:.0f}% of the time{paid}."
            yield "gpu-underused", f"{text} The job may be waiting for its data or its CPUs."

    def _limits_that_are_near(self) -> Iterator[tuple[str, str]]:
        context, run, now = self._context, self._context.run, self._context.clock.now()
        age = now - (context.attempt.job_started or now)
        dollars_left = None
        if budget := context.group.budget:  # a job's share is dealt anew until all is spent
            dollars_left = run.cost(now) + budget.left(now, budget.places) / budget.places
        ends = (
            ("timeout", run.id, run.plan.timeout - age),
            ("budget", run.batch or run.id, context.affordable_seconds(dollars_left)),
        )
        for option, name, left in ends:
            if left is not None and 0 < left <= warning_time(age + left):
                text = (
                    f"--{option} ends the job in {durations.show(left)}, and it is still working."
                )
                yield (
                    f"{option}-near",
                    f"{text} `podguard extend {name} --{option} ...` gives it more.",
                )

    def _way_to_end(self, usage: Usage) -> str:
        run = self._context.run
        if not usage.hung_for:
            return f"If it hangs, `podguard cancel {run.id}` ends it; --idle-timeout does not."
        if idle_timeout := run.request.idle_timeout:
            return f"--idle-timeout ends it after {durations.show(idle_timeout)}."
        return f"`podguard cancel {run.id}` ends it; --idle-timeout would do so by itself."

    def alert(self, kind: str, text: str) -> None:
        context = self._context
        if kind == "ecc-errors":
            context.warn_at_the_end(text)
        context.report(events.Alerted(kind))
        context.say(kind, text, "warning")
        if not post_alert(context.run, context.clock.now(), kind, text):
            context.say_once("notify-failed", "The --notify URL did not accept the alert.")


def _describe_hang(usage: Usage) -> str:
    if usage.still_for:
        return f"The job has done nothing at all for {durations.show(usage.still_for)}"
    return (
        f"The job seems to hang: for {durations.show(usage.spinning_for)} it has written nothing, "
        "and kept a GPU busy at low power without touching its memory"
    )
