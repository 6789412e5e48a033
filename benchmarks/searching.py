"""Finding what a job wrote, in a real container that holds a real CUDA PyTorch."""

import json
import statistics

from podguard_entrypoint import archive
from tests.support import parts, run, write
from tests.support.engines import SITE, import_image, root_file_system, running_engine

from .measuring import Cost, at_most

# Both run in the container, in turns. The find is GNU's, which is faster than busybox's.
PROGRAM = """\
import json, os, subprocess, sys, time
sys.path.insert(0, "/agent.pyz")
from podguard_entrypoint.agent import baseline, snapshots, state
from podguard_entrypoint.protocol.messages import PodSettings
os.makedirs(folder := "/workspace/.podguard/run/attempt-1")
pod = state.AgentState(folder, has_own_container=True)
pod.update(settings=PodSettings(1, 1, 1))
for n in range(1000):
    os.makedirs(f"{pod.job_folder}/src/{n // 50}", exist_ok=True)
    open(f"{pod.job_folder}/src/{n // 50}/{n}.py", "w").close()
baseline.record(pod)
time.sleep(0.1)
made = [f"{top}/made-{n}" for top in (pod.job_folder, "/tmp", "/opt") for n in range(100)]
for path in made:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    open(path, "w").close()
def ours():
    return [entry.path for entry in snapshots.JobFiles(pod).final(any_size=True).entries]
def find():
    command = ["/gnu-find", "/", "(", "-path", "/proc", "-o", "-path", "/sys", ")", "-prune", "-o"]
    command += ["-type", "f", "-newer", baseline.path_on_the_volume(pod), "-print"]
    return subprocess.check_output(command, text=True).split()
def timed(search):
    began = time.perf_counter()
    assert set(made) <= set(search())
    return time.perf_counter() - began
print(json.dumps([[timed(ours), timed(find)] for _ in range(8)][1:]))
"""


def measure():
    packages = parts.part("cuda-torch/lib/python3*/site-packages")
    write({"agent.pyz": archive.build()})
    find = parts.program("find")
    libraries = [word for word in run("ldd", find).stdout.split() if word.startswith("/")]
    more = [("agent.pyz", "agent.pyz"), (find, "gnu-find"), *((p, p[1:]) for p in libraries)]
    with running_engine() as engine:
        import_image(engine, "base", root_file_system(torch=False, more=more))
        mounts = [f"{packages}:/{SITE}:ro"]
        printed = engine.containers.run(
            "base", ["python3", "-c", PROGRAM], volumes=mounts, network_mode="none", remove=True
        )
    ours, theirs = (
        Cost(statistics.median(each), 0) for each in zip(*json.loads(printed), strict=True)
    )
    yield at_most(
        "Find what a job wrote, beside a CUDA PyTorch; against `find -newer`", ours, theirs, 3
    )
