"""Copy the shared definitions of one script into the others: make sync FROM=sac.py

There is no master file. A top-level name has the same text in every script that defines it, but for
those listed here. A helper or an import that a copied definition needs comes along with it.
"""

import ast
import sys
from pathlib import Path

FAMILIES = [{"spo_continuous.py", "ppo_continuous.py"}, {"sac.py", "td3.py"}, {"ars.py"}]
SCRIPTS = sorted(set().union(*FAMILIES))
OWN = {
    *("ALGORITHM", "Args", "Agent", "Batch", "compute_loss", "critic_loss", "actor_loss"),
    *("Collector", "Learner", "train", "check_settings", "describe_actor", "act_in_numpy"),
    *("count_outputs", "to_env_action", "batch_decoder", "other_inputs", "SHAPING_FLAGS"),
}
SHARED_IN_A_FAMILY = {
    *("flag", "default_flags", "mlp", "value_loss", "play", "open_envs", "kept_weights"),
    "BatchCollector",
}
OWN_IN_SOME = {
    "play_evaluation": {"ppo_continuous.py", "ars.py"},
    "load_initial_weights": {"td3.py"},
}


def is_shared(name: str, first: str, second: str) -> bool:
    if name in OWN or OWN_IN_SOME.get(name, set()) & {first, second}:
        return False
    return name not in SHARED_IN_A_FAMILY or any({first, second} <= each for each in FAMILIES)


def spans(source: str) -> dict[str, slice]:
    """The lines of each top-level function, class and constant, in the order of the file."""
    found: dict[str, slice] = {}
    for node in ast.parse(source).body:
        target = getattr(node, "targets", [getattr(node, "target", None)])[0]
        if name := getattr(node, "name", None) or getattr(target, "id", None):
            start = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1
            found[name] = slice(found[name].start if name in found else start, node.end_lineno)
    return found


def definitions(source: str) -> dict[str, str]:
    lines = source.splitlines(keepends=True)
    return {name: "".join(lines[span]) for name, span in spans(source).items()}


def imports(source: str) -> dict[str, str]:
    """For each imported name, a statement that imports it alone."""
    found = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            origin = f"from {node.module} " if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                name = alias.asname or alias.name.partition(".")[0]
                found[name] = f"{origin}import {ast.unparse(alias)}\n"
    return found


def names_used(source: str) -> set[str]:
    nodes = ast.walk(ast.parse(source))
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def splice(source: str, span: slice, text: str) -> str:
    lines = source.splitlines(keepends=True)
    lines[span] = [text]
    return "".join(lines)


def synced(sources: dict[str, str], origin: str, script: str) -> str:
    """The text of `script`, with the definitions that it shares with `origin` taken from there."""
    theirs, text = definitions(sources[origin]), sources[script]
    needed = set[str]()
    for name, ours in definitions(text).items():
        if name in theirs and theirs[name] != ours and is_shared(name, origin, script):
            text = splice(text, spans(text)[name], theirs[name])
            needed |= names_used(theirs[name]) - names_used(ours)
    order = list(theirs)
    while missing := (needed & theirs.keys()) - spans(text).keys() - OWN:
        name, places = min(missing, key=order.index), spans(text)
        before = [each for each in order[: order.index(name)] if each in places][-1]
        end = places[before].stop
        text = splice(text, slice(end, end), f"\n\n{theirs[name]}")
        needed |= names_used(theirs[name])
    for name in (needed & imports(sources[origin]).keys()) - imports(text).keys():
        text = text.replace("\nimport ", f"\n{imports(sources[origin])[name]}import ", 1)
    return text


def main() -> None:
    origin = Path(sys.argv[1]).name if len(sys.argv) == 2 else ""
    if origin not in SCRIPTS:
        sys.exit(f"error: name the script that you edited: make sync FROM={'|'.join(SCRIPTS)}")
    sources = {script: Path(script).read_text(encoding="utf-8") for script in SCRIPTS}
    for script in SCRIPTS:
        if (text := synced(sources, origin, script)) != sources[script]:
            Path(script).write_text(text, encoding="utf-8")
            print(f"Updated {script}")


if __name__ == "__main__":
    main()
