"""Copy the shared definitions of one script into the others: make sync FROM=sac.py

There is no master file. Below the harness line, a name has one text in every script that defines
it. Above the line too, but for the names listed here. A helper or an import that a copied
definition needs comes along with it.
"""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

HARNESS_LINE = "# --- The harness"
ON_POLICY = frozenset(["spo_continuous.py", "ppo_continuous.py"])
OFF_POLICY = frozenset(["sac.py", "td3.py"])
SCRIPTS = sorted({*ON_POLICY, *OFF_POLICY, "ars.py"})

# Of a class that is listed, the family still shares each member that is not.
DIFFER_IN_A_FAMILY = {
    ON_POLICY: """
        ALGORITHM SEAL Args Args.learning_rate Agent Agent.__init__ Agent.distribution Agent.act
        Batch Batch.value compute_loss Learner Learner.__init__ Learner.prepare Learner.estimate
        Learner.gradient_step Learner.update train check_settings count_outputs to_env_action
        batch_decoder play_evaluation describe_actor act_in_numpy SHAPING_FLAGS
    """.split(),
    OFF_POLICY: """
        ALGORITHM SEAL Args Args.num_critics Args.policy_delay Args.pre_tanh_reg Args.lr_schedule
        Agent Agent.__init__ Agent.act critic_loss actor_loss compute_loss Collector
        Collector.__init__ Collector.draw_noise Collector.state_dict Collector.load_state_dict
        Learner Learner.__init__ Learner.gradient_step check_settings describe_actor act_in_numpy
        default_flags SHAPING_FLAGS kept_weights other_inputs
    """.split(),
}
DIFFER_BETWEEN_FAMILIES = """
    mlp value_loss BatchCollector open_envs play
""".split()


def is_shared(name: str, first: str, second: str) -> bool:
    family = frozenset([first, second])
    if family in DIFFER_IN_A_FAMILY:
        return name not in DIFFER_IN_A_FAMILY[family]
    owner = name.partition(".")[0]
    listed = [DIFFER_BETWEEN_FAMILIES, *DIFFER_IN_A_FAMILY.values()]
    return not any(owner in names for names in listed)


def named_lines(body: list[ast.stmt], prefix: str = "") -> Iterator[tuple[str, slice]]:
    for node in body:
        target = getattr(node, "targets", [getattr(node, "target", None)])[0]
        if name := getattr(node, "name", None) or getattr(target, "id", None):
            start = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1
            yield prefix + name, slice(start, node.end_lineno)
            if isinstance(node, ast.ClassDef):
                yield from named_lines(node.body, f"{name}.")


def spans(source: str) -> dict[str, slice]:
    """The lines of each function, constant, class and Class.member, in the order of the file."""
    found: dict[str, slice] = {}
    for name, span in named_lines(ast.parse(source).body):
        found[name] = slice(found.get(name, span).start, span.stop)  # a constant may grow by +=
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
    ours = definitions(text)
    for name in theirs:  # a class comes before its members
        if name in ours and ours[name] != theirs[name] and is_shared(name, origin, script):
            text = splice(text, spans(text)[name], theirs[name])
            ours = definitions(text)

    used_before = names_used(sources[script])
    order = [name for name in theirs if "." not in name]
    while missing := (names_used(text) - used_before - spans(text).keys()) & theirs.keys():
        name, places = min(missing, key=order.index), spans(text)
        before = [each for each in order[: order.index(name)] if each in places][-1]
        end = places[before].stop
        text = splice(text, slice(end, end), f"\n\n{theirs[name]}")
    lacking = names_used(text) - imports(text).keys()
    for name, statement in imports(sources[origin]).items():
        if name in lacking and name not in used_before:
            is_standard = statement.split()[1].partition(".")[0] in sys.stdlib_module_names
            first = "import argparse\n" if is_standard else "import gymnasium as gym\n"
            text = text.replace(first, statement + first, 1)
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
