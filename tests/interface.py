"""What programs and shell loops can rely on. In a release's checkout, this prints its record:

PYTHONPATH=. python tests/interface.py > tests/samples/interface1.json
"""

import dataclasses
import importlib
import inspect
import json
import pkgutil

SCRIPTS = ["spo_continuous", "ppo_continuous", "sac", "td3", "ars"]


def signatures(module):
    """Each top-level function's and class's parameters, as `name` or `name=default`."""
    found = {}
    for name, thing in vars(module).items():
        is_defined_here = getattr(thing, "__module__", None) == module.__name__
        if callable(thing) and is_defined_here and name != "Args":
            try:
                parameters = inspect.signature(thing).parameters.values()
            except ValueError:  # an exception class
                parameters = []
            found[name] = " ".join(str(each.replace(annotation=each.empty)) for each in parameters)
    return found


def flags(script):
    actions = script.build_parser()._actions
    return " ".join(flag for action in actions for flag in action.option_strings)


def defaults(script, typed):
    return json.loads(json.dumps(dataclasses.asdict(script.parse_args(typed.split()))))


def record():
    import runtools

    tools = [f"runtools.{module.name}" for module in pkgutil.iter_modules(runtools.__path__)]
    found = {name: {"signatures": signatures(importlib.import_module(name))} for name in tools}
    for name in SCRIPTS:
        script = importlib.import_module(name)
        plain, commands = defaults(script, ""), ["--tuned"] * hasattr(script.Args(), "tuned")
        if name == "ars":
            commands += [f"--env_id {task.split()[0]}-v4" for task in script.TASK_DEFAULTS]
            commands += ["--init_from run"]
        changes = {
            typed: {
                key: value for key, value in defaults(script, typed).items() if value != plain[key]
            }
            for typed in commands
        }
        found[name] = {"signatures": signatures(script), "flags": flags(script)}
        found[name] |= {"defaults": plain, "other_defaults": changes}
    return found


if __name__ == "__main__":
    print(json.dumps(record(), indent=1))
