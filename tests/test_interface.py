"""A program or shell loop written against a release keeps working.

samples/interface1.json is the first release's record. Never regenerate it: a release adds a file.
"""

import importlib
import re
from dataclasses import fields

import pytest

import interface
from helpers import ROOT, SCRIPTS, over, read

RELEASED = read(ROOT / "tests/samples/interface1.json")


def still_takes(old, new):
    """The old parameters keep their places and defaults, and any further one has a default."""
    old, new = (re.findall(r"[*\w]+(?:=\(.*?\)|=\S+)?", text) for text in (old, new))
    kept = [a in (b, b.partition("=")[0]) for a, b in zip(old, new, strict=False)]
    added = new[len(old) :]
    return len(kept) == len(old) and all(kept) and all(re.search(r"[=*]", each) for each in added)


def test_the_comparison_tells_a_break_from_an_addition():
    assert still_takes("a b=1", "a b=1 c=None") and still_takes("a b", "a b=2")
    assert not any(still_takes("a b=1", new) for new in ("a", "a b=2", "a b", "b=1 a", "a b=1 c"))


@pytest.mark.parametrize("module", RELEASED)
def test_top_level_functions_and_classes_take_what_they_took(module):
    now = interface.signatures(importlib.import_module(module))
    old = RELEASED[module]["signatures"]
    assert not [name for name in old if name not in now or not still_takes(old[name], now[name])]


@over(SCRIPTS)
def test_flags_stay_and_so_does_their_order_in_args(script):
    released = RELEASED[script.__name__]
    assert set(released["flags"].split()) <= set(interface.flags(script).split())
    positional = [setting.name for setting in fields(script.Args) if not setting.kw_only]
    assert positional[: len(released["defaults"])] == list(released["defaults"])


@over(SCRIPTS)
def test_defaults_stay(script):
    released = RELEASED[script.__name__]
    for typed, changes in ({"": {}} | released["other_defaults"]).items():
        expected, now = released["defaults"] | changes, interface.defaults(script, typed)
        assert {name: now[name] for name in expected} == expected
