"""Tools, benchmarks and tests reach into a script only through the names that are declared."""

import re

from devtools import interface, sync
from helpers import ROOT

HOLDERS = r"(?<![\w/-])(?:script|spo|ppo|sac|td3|ars|copy|old|module)"
USE = re.compile(rf'{HOLDERS}(?:\.|, "|\[")(\w+)|names\[.(\w+).\]')
DEFINED = {
    name
    for script in sync.SCRIPTS
    for name in sync.spans((ROOT / script).read_text())
    if "." not in name
} | {"SCRIPT"}


def used_in(folder):
    files = [file for file in (ROOT / folder).rglob("*.py") if "samples" not in file.parts]
    found = {"".join(groups) for file in files for groups in USE.findall(file.read_text())}
    return found & DEFINED


def test_the_declared_names_are_those_in_use():
    tools, benchmarks = used_in("runtools"), used_in("benchmarks")
    assert sorted(tools) == interface.TOOLS
    assert sorted(benchmarks - tools) == interface.BENCHMARKS
    assert sorted(used_in("tests") - tools - benchmarks) == interface.TESTS
