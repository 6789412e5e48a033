"""A job moves only on evidence that its machine is at fault."""

import signal

import pytest

from podguard.model.store import Store
from podguard.pods import start_command
from podguard.providers.sim.scenario import GpuSpec, HostSpec, ImageSpec
from podguard.supervisor.phases import boot
from tests.support import cases, write
from tests.support.agents import broken_agent, changed_agent
from tests.support.rentals import A40, blames, podguard, results, run_job, supervise_here

pytestmark = pytest.mark.slow

TORCH = (ImageSpec(torch="2.4.1+cu124"),)
ECC = "CUDA error: uncorrectable ECC error encountered"
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"
CATCHES = (
    "import traceback\ntry: raise RuntimeError({!r})\nexcept Exception: traceback.print_exc()\n"
)
ERROR_803 = (
    "Unexpected error from cudaGetDeviceCount(). Did you run some cuda functions before calling "
    "NumCudaDevices() that might have already set an error? Error 803: system has unsupported "
    "display driver / cuda driver combination"
)
ON_THE_FIRST_POD = "import os, sys\nif os.environ['PODGUARD_ATTEMPT'] == '1': "


@pytest.mark.parametrize(
    ("source", "exit_code", "words"),
    [
        ("print('epoch 9: squared error 8031.7'); exit(1)", 1, ""),
        ("raise ConnectionError('503, the server is busy or unavailable')", 1, ""),
        (
            CATCHES.format(ECC)
            + "for n in range(300): print(n)\nimport os; os.kill(os.getpid(), 9)",
            128 + signal.SIGKILL,
            "RAM",
        ),
        (
            CATCHES.format("FlashAttention only supports Ampere GPUs or newer.")
            + "exit('too low')",
            1,
            "",
        ),
        ("exit(\"nvcc fatal: Unsupported gpu architecture 'compute_70'\")", 1, "flag is to blame"),
        (f"raise RuntimeError({ERROR_803!r})", 1, "its own environment"),
        (f"try: raise RuntimeError({NO_KERNEL!r})\nexcept RuntimeError: open('no.csv')", 1, ""),
    ],
)
def test_a_jobs_own_failure_is_run_once(cloud, source, exit_code, words):
    simulator = cloud()
    done = run_job(source)
    assert (done.returncode, len(simulator.world.pods)) == (exit_code, 1), done.stderr
    assert (done.report["outcome"], blames(done)) == ("failed", [None])
    assert words in done.stderr


def test_the_job_moves_when_the_gate_confirms_its_error(cloud):
    cloud(
        gpus=(GpuSpec(A40, 0.4, hosts=(HostSpec(fault="breaks-in-job"), HostSpec())),), images=TORCH
    )
    done = run_job("import torch\nfor _ in range(50): torch.ones(1, device='cuda') + 1")
    assert (done.returncode, blames(done)) == (0, ["host", None]), done.stderr
    assert "CUDA error 999" in done.stderr


def test_a_driver_fault_that_vllms_server_only_relays_moves_the_job(cloud):
    cloud(gpus=(GpuSpec(A40, 0.4, hosts=(HostSpec(cuda="12.4"), HostSpec(cuda="13.0"))),))
    (log,) = (case["log"] for case in cases("logs") if "root cause above" in case["log"])
    done = run_job(f"{ON_THE_FIRST_POD}print({log!r}); exit(1)")
    assert (done.returncode, blames(done)) == (0, ["driver", None]), done.stderr


def test_a_driver_that_is_too_old_is_tried_only_once_for_each_major_version(cloud):
    cloud(
        gpus=(
            GpuSpec(
                A40, 0.4, hosts=tuple(HostSpec(cuda=c) for c in ("12.8", "12.9", "13.0", "13.1"))
            ),
        )
    )
    done = run_job(
        "exit('CUDA error: CUDA driver version is insufficient for CUDA runtime version')"
    )
    assert (done.returncode, blames(done)) == (1, ["driver", None]), done.stderr
    assert "its own environment" in done.stderr


def test_an_error_that_the_real_torchrun_relays_moves_the_job(cloud):
    cloud(images=TORCH)
    write({"job.py": f"{ON_THE_FIRST_POD}raise RuntimeError({ECC!r})"})
    done = podguard("run", "--", "torchrun", "--master-addr=127.0.0.1", "--master-port=0", "job.py")
    assert done.returncode == 0, done.stderr
    assert "rejected (host)" in done.stderr


def test_the_same_error_on_a_second_machine_is_not_the_hosts(cloud):
    cloud()
    done = run_job(f"raise RuntimeError({ECC!r})")
    assert (done.returncode, blames(done)) == (1, ["host", None])
    assert "same error" in done.report["warnings"][0]


def test_variables_that_crash_the_gate_are_the_jobs_fault(cloud):
    cloud()
    done = run_job("", "--env", "PYTHONHOME=/nowhere", "--env", "A=1")
    assert (done.returncode, blames(done)) == (84, ["config"])
    assert "drop PYTHONHOME." in done.stderr


def test_a_project_may_have_modules_named_as_pythons_own(cloud):
    cloud(images=TORCH)
    shadows = dict.fromkeys(("types.py", "json.py"), "raise ImportError('the project\\'s')")
    write({**shadows, "src/job.py": "import torch; print('ran')"})
    done = podguard("run", "src/job.py", "--setup", "pip --version")
    assert (done.returncode, done.stdout) == (0, "ran\n"), done.stderr


def test_a_defect_of_ours_while_the_pod_boots_exits_1(cloud, monkeypatch):
    simulator = cloud()
    monkeypatch.setattr(boot, "_BootWatch", None)
    conclusion = supervise_here("")
    assert (conclusion.outcome, conclusion.exit_code, len(simulator.world.pods)) == ("error", 1, 1)


@pytest.mark.parametrize(
    ("module", "line"),
    [
        (
            "agent/main.py",
            "def _serve(setting: Callable[[str], str], read_body: BodyReader) -> None:",
        ),
        ("gate/check.py", "def run_gate(options: Options) -> Report:"),
        ("files/local.py", "def path_of(self, name: str) -> str:"),
        ("agent/baseline.py", "def stamps_of(scan: Scan) -> dict[str, str]:"),
    ],
)
def test_a_defect_of_ours_in_the_pod_exits_1_and_blames_no_host(cloud, monkeypatch, module, line):
    simulator = cloud()
    monkeypatch.setattr(start_command.archive, "build", broken_agent(module, line))
    conclusion = supervise_here("")
    assert (conclusion.outcome, conclusion.exit_code) == ("error", 1), conclusion
    assert len(simulator.world.pods) == 1
    assert Store().find("id").attempts[0].blame is None


def test_an_ending_that_the_launcher_does_not_know_is_no_lost_pod(cloud, monkeypatch):
    simulator = cloud()
    newer = changed_agent("protocol/messages.py", 'FINISHED = "finished"', 'FINISHED = "dozed"')
    monkeypatch.setattr(start_command.archive, "build", newer)
    conclusion = supervise_here("open('result', 'w').write('x')", "--restartable")
    assert (conclusion.exit_code, len(simulator.world.pods)) == (1, 1)
    assert ("'dozed'" in conclusion.message, results()) == (True, {"result": b"x"})
