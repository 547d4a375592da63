"""The scripts repeat their plumbing, and the copies must not drift apart."""

import ast
from collections import defaultdict
from pathlib import Path

from helpers import SCRIPTS

# Any other top-level name has the same text in every script that defines it.
MEANT_TO_DIFFER = {
    *("ALGORITHM", "flag", "Args", "Agent", "Batch", "compute_loss"),
    *("Policy", "to_env_action", "Collector", "Learner", "train", "check_settings"),
}
SOURCES = {script.__name__: Path(script.__file__).read_text() for script in SCRIPTS}


def definitions(source):
    found, lines = defaultdict(str), source.splitlines(keepends=True)
    for node in ast.parse(source).body:
        targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
        if name := getattr(node, "name", None) or getattr(targets[0], "id", None):
            start = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
            found[name] += "".join(lines[start - 1 : node.end_lineno])
    return found


def names_that_differ(sources):
    texts = defaultdict(set)
    for source in sources.values():
        for name, text in definitions(source).items():
            texts[name].add(text)
    return {name for name in texts if len(texts[name]) > 1}


def test_only_the_listed_definitions_differ():
    assert names_that_differ(SOURCES) == MEANT_TO_DIFFER


def test_an_edit_to_one_copy_is_noticed():
    edited = SOURCES["ppo_continuous"].replace("os.fsync(file.fileno())", "pass")
    edited = edited.replace("LONGEST_EPISODE = 100_000", "LONGEST_EPISODE = 5")
    noticed = names_that_differ(SOURCES | {"ppo_continuous": edited}) - MEANT_TO_DIFFER
    assert noticed == {"replacing", "LONGEST_EPISODE"}
