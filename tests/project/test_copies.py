"""The scripts repeat their harness, and the copies must not drift apart."""

import subprocess
import sys
from itertools import combinations
from pathlib import Path

import pytest

from devtools import sync
from helpers import GRADIENT_SCRIPTS, ROOT
from runtools.new.text import sealed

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


def sync_from(origin, text):
    for script, source in (SOURCES | {origin: text}).items():
        Path(script).write_text(source)
    subprocess.run([sys.executable, sync.__file__, origin], check=True)
    return {script: Path(script).read_text() for script in SOURCES}


def test_shared_definitions_are_alike():
    assert not drifted(SOURCES), "run: make sync FROM=<the script that you edited>"


def test_the_harness_is_one_text_and_no_copy_of_it_stands_above_the_line():
    above, below = {}, {}
    for script, source in SOURCES.items():
        above[script], below[script] = source.split(f"\n{sync.HARNESS_LINE}")
        below[script] = sync.HARNESS_LINE + below[script]
    assert not differences(below)
    names = [set().union(*map(sync.spans, side.values())) for side in (above, below)]
    assert not set.intersection(*names)


def test_only_definitions_that_do_differ_are_exempt():
    found = differences(SOURCES)
    for family, exempt in sync.DIFFER_IN_A_FAMILY.items():
        assert {name for name, *pair in found if set(pair) == family} == set(exempt)
    assert set(sync.DIFFER_BETWEEN_FAMILIES) <= {name for name, *_ in found}


@pytest.mark.parametrize(
    ("origin", "twin", "line"),
    [
        ("spo_continuous.py", "ppo_continuous.py", "self.returns = np.zeros(args.num_envs)"),
        ("ppo_continuous.py", "spo_continuous.py", "is_last[-1] = True"),
        ("sac.py", "td3.py", "warm_up = run.steps < args.learning_starts"),
        ("td3.py", "sac.py", "rows = self.buffer.sample(args.batch_size)"),
    ],
)
def test_what_a_family_shares_is_held_alike(origin, twin, line):
    edited = SOURCES[origin].replace(line, f"{line} or None")
    assert drifted(SOURCES | {origin: edited})
    expected = {origin: edited, twin: SOURCES[twin].replace(line, f"{line} or None")}
    assert sync_from(origin, edited) == SOURCES | expected


def test_an_edit_is_noticed_and_reaches_every_copy_with_what_it_needs():
    edited = SOURCES["sac.py"].replace("os.fsync(file.fileno())", "sync_file(file)")
    edited = edited.replace("LONGEST_EPISODE = 100_000", "LONGEST_EPISODE = 5")
    helper = "def sync_file(file):\n    posix.fsync(file)\n\n\n"
    edited = edited.replace("\ndef write(", f"\n{helper}def write(")
    edited = edited.replace("import os\n", "import os\nimport posix\n")
    edited = edited.replace("class Agent(nn.Module):", "class Agent(nn.Module):  # mine")
    assert drifted(SOURCES | {"sac.py": edited}) == {"write", "LONGEST_EPISODE"}

    after = sync_from("sac.py", edited)
    assert not drifted(after) and after["sac.py"] == edited
    for script in SOURCES.keys() - {"sac.py"}:
        old, new = sync.definitions(SOURCES[script]), sync.definitions(after[script])
        changed = {name for name in new if new[name] != old.get(name)}
        assert changed == {"write", "LONGEST_EPISODE", "sync_file"}
        assert "posix" in sync.imports(after[script])


def test_each_script_with_graphs_is_sealed_as_it_stands():
    for script in GRADIENT_SCRIPTS:
        assert not script.IS_EDITED, "run: make sync FROM=<the script that you edited>"
        assert sealed(script.SCRIPT) == script.SCRIPT != sealed(script.SCRIPT + "#")[:-1]


@pytest.mark.parametrize(
    ("file", "names"),
    [
        ("secrets.py", ["SECRET"]),
        ("policy/envs.py", ["resize", "name_inputs"]),
        ("play/infos.py", ["find_holder"]),
    ],
)
def test_what_the_tools_must_do_as_the_scripts_do_is_the_same_text(file, names):
    theirs = sync.definitions((ROOT / "runtools" / file).read_text())
    for name in names:
        assert theirs[name] == sync.definitions(SOURCES["sac.py"])[name]
