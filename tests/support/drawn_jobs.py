"""Jobs drawn from a seed that do things to files, and the judge: the same job run directly."""

import json
import random
import shutil
import sys
from pathlib import Path

from . import results_in, run, write

NAMES = ("a", "data", "cache", ".cache", "model.pt", "x.zip", ".git", "é ;*", "A", "log.txt")
PROJECT = {"a": "of the project", "data/model.pt": "of the project too"}
ROOTS = ("job", "job", "job", "parent", "home", "tmp")
JOB = """\
import json, os, shutil, sys, time
ROOTS = {"job": os.getcwd(), "parent": os.path.dirname(os.getcwd())}
ROOTS.update(home=os.path.expanduser("~"), tmp=os.environ.get("TMPDIR", "/tmp"))
plan = json.load(open(sys.argv[1]))

def path_of(place):
    return os.path.join(ROOTS[place[0]], *place[1:])

def clear(path):
    is_a_folder = os.path.isdir(path) and not os.path.islink(path)
    shutil.rmtree(path) if is_a_folder else os.path.lexists(path) and os.unlink(path)

def world():
    found, pending = {}, [[root, name] for root in ROOTS for name in plan["tops"][root]]
    while pending:
        place = pending.pop()
        path, name = path_of(place), "/".join(place)
        if os.path.isfile(path):
            status = os.stat(path)
            found[name] = [open(path).read(), status.st_mode & 0o777, status.st_mtime_ns]
        elif os.path.isdir(path) and len(place) < 5:
            pending += ([*place, child] for child in os.listdir(path))
        if os.path.islink(path):
            found[name + " is a link"] = ["", 0, 0]
    times = sorted({each[2] for each in found.values() if "project" not in each[0][-11:]})
    return {n: [*each[:2], each[2] in times and times.index(each[2])] for n, each in found.items()}

def do(number, what, place, other):
    path, other = path_of(place), path_of(other)
    if what == "delete":
        return clear(path)
    if what == "chmod":
        return os.path.isfile(path) and os.chmod(path, 0o750)
    if what == "rename" and os.path.islink(other):
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if what == "rename" and os.path.isfile(other) and not os.path.lexists(path):
        shutil.move(other, path)
    elif what == "rename" and place[0] == "job" and other.startswith(ROOTS["job"]):
        os.rename(other, path)
    elif what == "link":
        is_near = number % 2 and other.startswith(ROOTS["parent"]) and place[0] == "job"
        clear(path)
        os.symlink(os.path.relpath(other, os.path.dirname(path)) if is_near else other, path)
    elif what in ("write", "append", "read"):
        text = json.dumps(world(), sort_keys=True)[-200:] if what == "read" else ""
        with open(path, "a" if what == "append" else "w") as file:
            file.write(f"{text}{plan['seed']}-{number};")

def tidy():
    # A link that a move has turned towards what is not the job's would compare two machines.
    tops = [path_of([root, name]) for root in ROOTS for name in plan["tops"][root]]
    links = [p for p in tops if os.path.islink(p)]
    links += [os.path.join(d, n) for top in tops if not os.path.islink(top)
              for d, folders, files in os.walk(top) for n in folders + files]
    for link in filter(os.path.islink, links):
        if not any((os.path.realpath(link) + "/").startswith(top + "/") for top in tops):
            os.unlink(link)

os.umask(0o022)
first = int(open("ck/done").read()) if os.path.exists("ck/done") else 0
for number, step in list(enumerate(plan["steps"]))[first:]:
    if number == len(plan["steps"]) // 2 and not first:
        os.makedirs("ck", exist_ok=True)
        with open("ck/done", "w") as file:
            file.write(str(number))
        if os.environ.get("HALFWAY") == "fail":
            sys.exit(3)
        if os.environ.get("HALFWAY") == "wait":
            time.sleep(600)
    try:
        do(number, *step)
    except OSError:
        pass
    tidy()
    time.sleep(0.012)  # so that each write has a time of its own
print(json.dumps(world(), sort_keys=True))
"""


def draw(seed, *, links_off_the_volume=True):
    """Put a job into the current folder, and return the name of its plan.

    Each simulated pod has its home folder at another path, unlike real ones. So a link to it that
    stays on a network volume would lead nowhere on the next.
    """
    chance = random.Random(seed)
    tops = {root: chance.sample(NAMES, 2) for root in dict.fromkeys(ROOTS)}
    tops["job"] = sorted({*tops["job"], "a", "data"})
    tops["home"] = [name if name != ".cache" else ".cache2" for name in tops["home"]]
    below = ["model.pt", *chance.sample(NAMES, 2)]

    def place():
        root = chance.choice(ROOTS)
        return [root, chance.choice(tops[root]), *chance.choices(below, k=chance.randint(0, 2))]

    kinds = [
        *["write"] * 4,
        "append",
        "append",
        "rename",
        "rename",
        "link",
        "delete",
        "chmod",
        "read",
    ]
    steps = []
    for _ in range(50):
        earlier = chance.choice(steps)[1] if steps else place()
        what = chance.choice(kinds)
        is_of_an_earlier = what in ("append", "delete", "chmod") and chance.random() < 0.8
        steps.append(
            [what, earlier if is_of_an_earlier else place(), earlier[: chance.randint(2, 4)]]
        )
    if not links_off_the_volume:
        steps = [each for each in steps if each[0] != "link" or each[2][0] in ("job", "parent")]
    name = f"plan-{seed}.json"
    write(
        {**PROJECT, "job.py": JOB, name: json.dumps({"seed": seed, "tops": tops, "steps": steps})}
    )
    return name


class Direct:
    """The job, run on this machine in a copy of the project."""

    def __init__(self, plan):
        top = Path("../direct").resolve()
        self.roots = {"job": top / "parent/job", "parent": top / "parent"}
        self.roots |= {"home": top / "home", "tmp": top / "tmp"}
        shutil.copytree(".", self.roots["job"])
        self._found = {p: p.stat().st_ctime_ns for p in self.roots["job"].rglob("*")}
        (top / "home").mkdir(), (top / "tmp").mkdir()
        env = {"HOME": str(top / "home"), "TMPDIR": str(top / "tmp")}
        done = run(sys.executable, "job.py", plan, cwd=self.roots["job"], env=env)
        assert done.returncode == 0, done.stderr
        self.world = json.loads(done.stdout)

    def made(self):
        """Return each file that the job wrote, by every name that it may have among the results."""
        job, made = self.roots["job"], {}
        links = [path for path in job.rglob("*") if path.is_symlink() and path.is_dir()]
        for root, folder in self.roots.items():
            for path in (p for p in folder.rglob("*") if p.is_file() and not p.is_symlink()):
                is_new = self._found.get(path) != path.stat().st_ctime_ns
                if is_new and (root == "job") == path.is_relative_to(job):
                    own = path.relative_to(folder)
                    behind = (link for link in links if path.is_relative_to(link.resolve()))
                    others = [e.relative_to(job) / path.relative_to(e.resolve()) for e in behind]
                    names = [own] if root == "job" else [Path("_elsewhere", root, own), *others]
                    made[path] = [str(name) for name in names]
        return made

    def judge(self, printed, results):
        """`results` has the content and time of each file that has arrived, by its name."""
        seen = json.loads(printed.splitlines()[-1])
        both = {name: (seen.get(name), self.world.get(name)) for name in (*seen, *self.world)}
        differing = {name: pair for name, pair in both.items() if pair[0] != pair[1]}
        assert not differing, f"the job saw other files: {differing}"
        times = {}
        for path, names in self.made().items():
            name = next((name for name in names if name in results), None)
            assert name, f"{names[0]} was lost"
            assert results[name][0] == path.read_bytes(), name
            times[path] = results[name][1]
        own = [path for path in times if path.read_text() not in PROJECT.values()]
        assert sorted(own, key=times.get) == sorted(own, key=lambda path: path.stat().st_mtime_ns)
        files = (p for root in self.roots.values() for p in root.rglob("*") if p.is_file())
        there = {path.read_bytes() for path in files}
        extra = {n for n, (content, _) in results.items() if content not in there} - {"ck/done"}
        assert not extra, f"the job did not leave {extra}"


def at_home(run_id):
    files = results_in(Path("outputs", run_id))
    return {name: (path.read_bytes(), path.stat().st_mtime_ns) for name, path in files.items()}
