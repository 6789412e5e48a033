"""The shape that docs/architecture.md describes, held against every source file."""

import ast
import graphlib
import re
from collections import Counter

from podguard.model.attempt import Attempt
from tests.support import ROOT

LAUNCHER, ENTRYPOINT = ROOT / "launcher/podguard", ROOT / "entrypoint/podguard_entrypoint"
SOURCES = {
    ".".join(path.relative_to(top.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for top in (LAUNCHER, ENTRYPOINT)
    for path in top.rglob("*.py")
}


def imported_by(module):
    """Yield our modules that one imports, also inside functions and only for types."""
    package = module.split(".") if SOURCES[module].stem == "__init__" else module.split(".")[:-1]
    for node in ast.walk(ast.parse(SOURCES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) - node.level + 1] if node.level else []
            base = ".".join([*start, *filter(None, [node.module])])
            names = (f"{base}.{alias.name}" for alias in node.names)
            yield from (name if name in SOURCES else base for name in names)


IMPORTS = {module: set(imported_by(module)) & SOURCES.keys() - {module} for module in SOURCES}


def layers():
    """Map each part of the launcher to its row in the manual's table, counted from the top."""
    table = (ROOT / "docs/architecture.md").read_text().partition("| `launcher/podguard` |")[2]
    rows = re.findall(r"^\| (`.+?`) \|", table.partition("\n\n")[0], re.M)
    names = [re.findall(r"`(\w+)(?:\.py)?`", row) for row in rows]
    return {name: depth for depth, row in enumerate(names) for name in row}


def part_of(module):
    return [*module.split("."), "__init__"][1]


def of_the_launcher(modules):
    return [module for module in modules if module.partition(".")[0] == "podguard"]


def holding(pattern, *folders):
    paths = (path for folder in folders for path in folder.rglob("*.py"))
    return sorted(
        path.relative_to(ROOT).as_posix() for path in paths if re.search(pattern, path.read_text())
    )


def test_the_manual_names_every_part_of_the_launcher():
    assert set(layers()) == set(map(part_of, of_the_launcher(SOURCES)))


def test_no_part_imports_one_above_or_beside_it():
    depth = layers()
    upwards = {
        (module, target)
        for module in of_the_launcher(SOURCES)
        for target in of_the_launcher(IMPORTS[module])
        if part_of(target) != part_of(module) and depth[part_of(target)] <= depth[part_of(module)]
    }
    assert upwards == set()


def test_there_is_no_import_circle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(SOURCES)


def test_the_launcher_imports_nothing_that_runs_a_pod():
    imported = {target for module in of_the_launcher(SOURCES) for target in IMPORTS[module]}
    of_the_pod = {part_of(each) for each in imported if each.startswith("podguard_entrypoint.")}
    assert not of_the_pod & {"agent", "container", "cli"}


def test_the_entrypoint_imports_nothing_of_the_launcher():
    others = SOURCES.keys() - set(of_the_launcher(SOURCES))
    assert of_the_launcher(target for module in others for target in IMPORTS[module]) == []


def test_only_a_provider_knows_its_name():
    names = {"runpod", "vast", "local", "slurm", "docker", "sim"}
    others = (p for p in LAUNCHER.rglob("*.py") if not names & set(p.relative_to(LAUNCHER).parts))
    naming = [
        path.name
        for path in others
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and node.value in names
    ]
    assert naming == ["request.py"]  # for the default


def test_a_class_name_has_one_meaning():
    found = (re.findall(r"^class ([A-Z]\w*)", path.read_text(), re.M) for path in SOURCES.values())
    counts = Counter(name for names in found for name in names)
    assert [name for name, count in counts.items() if count > 1] == []


def test_only_the_command_line_changes_the_state_of_the_process():
    changes = (
        r"signal\.signal|chdir\(|putenv|environ(\[.*\] =|\.(update|pop|setdefault))|import click"
    )
    outside = [path for path in holding(changes, LAUNCHER) if not re.search("/(cli|sim)/", path)]
    assert outside == ["launcher/podguard/serverless.py"], (
        "its process is the job, which gets cures"
    )


def test_nothing_in_the_launcher_touches_the_path_of_imports():
    assert [path for path in holding(r"(?<!\")sys\.path\b", LAUNCHER) if "/sim/" not in path] == []


def test_a_lease_knows_of_no_job():
    sources = [m for m in SOURCES if m.startswith("podguard.pods") or m == "podguard.model.lease"]
    of_a_job = {"podguard.model.attempt", "podguard.model.plan", "podguard.model.request"}
    assert [module for module in sources if IMPORTS[module] & of_a_job] == []


def test_one_module_changes_an_attempt():
    """An attempt is frozen, so mypy sees to assignments. That leaves changed copies."""
    copies = r"replace\(\s*([\w.]*\battempt|[\w.]*attempts\[.*?\]|[\w.]*\b(current|kept|last_\w+)),"
    assert holding(copies, LAUNCHER) == ["launcher/podguard/supervisor/transitions.py"]
    assert Attempt.__dataclass_params__.frozen


def test_the_model_and_the_protocol_have_types_for_all_that_they_hold():
    assert (
        holding(r"(?i)(dict|mapping)\[str, Any\]", LAUNCHER / "model", ENTRYPOINT / "protocol")
        == []
    )
