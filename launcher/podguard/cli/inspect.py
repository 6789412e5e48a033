"""`podguard inspect`."""

from __future__ import annotations

import sys
from dataclasses import asdict

import click

from podguard_entrypoint.gate.facts import Driver
from podguard_entrypoint.gate.report import EXIT_NO_VERDICT, render_finding
from podguard_entrypoint.gate.tables import gpus

from ..offline import inspection
from . import options
from .display.console import print_json, print_report, table


@click.command()
@click.argument("target", shell_complete=options.files)
@click.option("--gpu", help="Give a verdict for this GPU.")
@options.for_a_described_machine
@click.option("--deep", is_flag=True, help="Read an image's layers, and do not guess.")
@options.as_json
def inspect(
    target: str,
    gpu: str | None,
    driver: str | None,
    platform: str | None,
    deep: bool,
    as_json: bool,
) -> int:
    """Show what a build holds and which GPUs run it.

    TARGET is an image, an environment, a wheel, a binary, a release such as torch==2.4.1+cu124,
    or a list such as "sm_80 sm_90".
    """
    model = gpus.resolve(gpu) if gpu else None
    platform = platform or options.usual_platform(arm_host=bool(model and model.arm_host))
    known_driver = options.driver_of(driver, platform)
    subject = inspection.resolve(target, platform, deep=deep)
    if not as_json:
        print(_heading(subject))
    if model is None:
        return _overview(subject, known_driver, as_json=as_json)
    report = inspection.on_gpu(subject, model, known_driver)
    print_report(report, as_json=as_json)
    return report.exit_code


def _heading(subject: inspection.Subject) -> str:
    build = subject.build
    lines = [f"{build.label[0].upper()}{build.label[1:]}: {subject.basis} from {subject.source}"]
    if subject.targets:
        lines.append(f"  targets: {' '.join(subject.targets)}")
    for library in build.libraries:
        held = library.problem or " ".join(library.common_targets) or "no target in every part"
        lines.append(f"  {library.package} ({library.file}): {held}")
    return "\n".join(lines) + "\n" if subject.source else "Nothing is known of this build.\n"


def _overview(subject: inspection.Subject, driver: Driver, *, as_json: bool) -> int:
    caveats = inspection.caveats(subject)
    generations = inspection.by_generation(subject, driver)
    generations = [row for row in generations if row.verdict != "unknown"]
    if as_json:
        rows = [asdict(row) for row in generations]
        findings = [finding.to_json() for finding in caveats]
        print_json(inspection.details(subject) | {"generations": rows, "findings": findings})
    else:
        cells = [
            (g.name, g.arch, ", ".join(g.examples), g.verdict, g.limit or "") for g in generations
        ]
        headers = ("GENERATION", "ARCH", "FOR EXAMPLE", "VERDICT", "LIMITED BY")
        lines = [table(headers, cells, sys.stdout)] if cells else []
        print("\n".join([*lines, *map(render_finding, caveats)]))
    return 0 if generations else EXIT_NO_VERDICT
