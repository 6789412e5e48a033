"""The benchmarks take too long for every change, so at least their imports are tried here."""

import importlib
import re

import pytest

from benchmarks.__main__ import GROUPS


@pytest.mark.parametrize("name", GROUPS)
def test_a_benchmark_and_the_programs_in_it_import_only_what_exists(name):
    group = importlib.import_module(f"benchmarks.{name}")
    programs = "\n".join(value for value in vars(group).values() if isinstance(value, str))
    for statement in re.findall(r"^from podguard\S* import .*", programs, re.MULTILINE):
        exec(statement, {})
    assert callable(group.measure)
