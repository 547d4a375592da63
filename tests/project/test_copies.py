"""The scripts repeat their harness, and the copies must not drift apart."""

import subprocess
import sys
from itertools import combinations
from pathlib import Path

from devtools import sync
from helpers import ROOT

SOURCES = {script: (ROOT / script).read_text() for script in sync.SCRIPTS}


def differences(sources):
    """(name, script, script) for each pair of unlike definitions."""
    texts = {script: sync.definitions(source) for script, source in sources.items()}
    return {
        (name, first, second)
        for first, second in combinations(texts, 2)
        for name in texts[first].keys() & texts[second].keys()
        if texts[first][name] != texts[second][name]
    }


def drifted(sources):
    return {name for name, *pair in differences(sources) if sync.is_shared(name, *pair)}


def test_shared_definitions_are_alike():
    assert not drifted(SOURCES), "run: make sync FROM=<the script that you edited>"


def test_only_definitions_that_do_differ_are_exempt():
    exempt = sync.OWN | sync.SHARED_IN_A_FAMILY | sync.OWN_IN_SOME.keys()
    assert {name for name, *_ in differences(SOURCES)} == exempt


def test_an_edit_is_noticed_and_reaches_every_copy_with_what_it_needs():
    edited = SOURCES["sac.py"].replace("os.fsync(file.fileno())", "sync_file(file)")
    edited = edited.replace("LONGEST_EPISODE = 100_000", "LONGEST_EPISODE = 5")
    helper = "def sync_file(file):\n    posix.fsync(file)\n\n\n"
    edited = edited.replace("\ndef write(", f"\n{helper}def write(")
    edited = edited.replace("import os\n", "import os\nimport posix\n")
    edited = edited.replace("class Agent(nn.Module):", "class Agent(nn.Module):  # mine")
    for script, source in (SOURCES | {"sac.py": edited}).items():
        Path(script).write_text(source)
    assert drifted(SOURCES | {"sac.py": edited}) == {"write", "LONGEST_EPISODE"}

    subprocess.run([sys.executable, sync.__file__, "sac.py"], check=True)
    after = {script: Path(script).read_text() for script in SOURCES}
    assert not drifted(after) and after["sac.py"] == edited
    for script in SOURCES.keys() - {"sac.py"}:
        old, new = sync.definitions(SOURCES[script]), sync.definitions(after[script])
        changed = {name for name in new if new[name] != old.get(name)}
        assert changed == {"write", "LONGEST_EPISODE", "sync_file"}
        assert "posix" in sync.imports(after[script])
