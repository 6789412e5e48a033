"""Records what libcuda and NVML answer, byte for byte, and plays it back to the driver probe.

Run as a module, it prints a recording of this machine: `calls`, each with its function, arguments
and return code, and the `facts` that the probe made of them. An argument is a number, or the bytes
behind it in hex, `before` the call and, if it changed them, `after`.
"""

import contextlib
import ctypes
import json
from unittest import mock

from podguard_entrypoint.gate.probes import nvidia

_UNKNOWN_FUNCTION = {"cu": 801, "nv": 3}
# Machines with a GPU are rare, so a recording also holds what the probe does not ask.
_MORE_OF_NVML = (
    *("EnforcedPowerLimit", "PowerManagementDefaultLimit", "PowerManagementLimit", "PowerUsage"),
    *("CurrPcieLinkWidth", "MaxPcieLinkWidth", "CurrPcieLinkGeneration", "MaxPcieLinkGeneration"),
    *("UtilizationRates", "PerformanceState", "CurrentClocksEventReasons", "MemoryInfo"),
)


def record():
    calls, load = [], ctypes.CDLL
    with mock.patch("ctypes.CDLL", lambda name: _Recorder(load(name), calls)):
        facts = _probe()
        with contextlib.suppress(OSError):
            _ask_for_more(ctypes.CDLL("libnvidia-ml.so.1"), facts["gpus"])
    return {"format": 1, "facts": facts, "calls": calls}


def replay(recording):
    """Return the facts that today's probe makes of a recording."""
    with mock.patch("ctypes.CDLL", lambda _: _Player(recording["calls"])):
        return _probe()


def _probe():
    facts = {}
    nvidia.report((), facts.update)
    return {name: value for name, value in facts.items() if name != "library"}


def _ask_for_more(nvml, gpus):
    for gpu in gpus:
        device = ctypes.c_void_p()
        if nvml.nvmlDeviceGetHandleByUUID(gpu["uuid"].encode(), ctypes.byref(device)) == 0:
            for name in _MORE_OF_NVML:
                with contextlib.suppress(AttributeError):
                    getattr(nvml, f"nvmlDeviceGet{name}")(device, (ctypes.c_ulonglong * 3)())


def _memory_of(argument):
    return getattr(argument, "_obj", argument)  # what `byref` points to


def _shown(argument):
    return argument if isinstance(argument, int) else bytes(_memory_of(argument)).hex()


class _Recorder:
    def __init__(self, library, calls):
        self._library, self._calls = library, calls

    def __getattr__(self, name):
        function = getattr(self._library, name)

        def call(*arguments):
            before = list(map(_shown, arguments))
            code = function(*arguments)
            now = enumerate(map(_shown, arguments))
            after = {str(index): value for index, value in now if value != before[index]}
            self._calls.append({"function": name, "before": before, "after": after, "code": code})
            return code

        return call


class _Player:
    def __init__(self, calls):
        self._calls = calls

    def __getattr__(self, name):
        def call(*arguments):
            asked = (name, list(map(_shown, arguments)))
            for recorded in self._calls:
                if (recorded["function"], recorded["before"]) == asked:
                    for index, digits in recorded["after"].items():
                        place = ctypes.addressof(_memory_of(arguments[int(index)]))
                        ctypes.memmove(place, bytes.fromhex(digits), len(digits) // 2)
                    return recorded["code"]
            return _UNKNOWN_FUNCTION[name[:2]]

        return call


if __name__ == "__main__":
    print(json.dumps(record(), indent=1))
