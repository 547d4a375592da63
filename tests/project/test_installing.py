"""The scripts as users get them: one copied file, or an installed command."""

import ctypes.util
import os
import re
import shutil
import site
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from helpers import ROOT, SCRIPTS, ars, flags, launch, over, ppo, read, spo, train, weights
from runtools.new.text import text_of

OWN_ENV = """
import gymnasium
gymnasium.register("Mine-v0", "gymnasium.envs.mujoco.hopper_v5:HopperEnv", max_episode_steps=20)
"""


@over([ppo, ars])
def test_a_renamed_copy_trains_on_a_users_env_under_spawn(script, forget_modules):
    spawning = (
        "if __name__ == '__main__':\n    multiprocessing.set_start_method('spawn')\n    main()"
    )
    source = Path(script.__file__).read_text().rpartition('if __name__ == "__main__":')[0]
    Path("my idea.py").write_text(f"{source}import multiprocessing\n{spawning}")
    Path("mine.py").write_text(OWN_ENV)
    text = "--env_id mine:Mine-v0" + " --num_workers 2" * hasattr(script, "Workers")
    process = launch("my idea.py", flags(script, text), PYTHONPATH="", PYTHONDONTWRITEBYTECODE="1")
    output, _ = process.communicate(timeout=180)
    assert process.returncode == 0, output
    assert sorted(os.listdir()) == ["mine.py", "my idea.py", "runs"]
    (folder,) = Path("runs/mine_Mine-v0").glob("my_idea,*/seed_1")
    train(script, "--env_id mine:Mine-v0")
    assert weights(folder) == weights("run")


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs OSMesa")
def test_it_trains_where_mujoco_draws_with_osmesa():
    """An optimiser imports triton, and that crashes once OSMesa is loaded."""
    process = launch(SCRIPTS[0].__file__, flags(SCRIPTS[0]), MUJOCO_GL="osmesa")
    output, _ = process.communicate(timeout=180)
    assert process.returncode == 0, output


def call(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_installed_commands_train_outside_the_checkout(tmp_path):
    junk = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=junk)
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]:
        call(*git, *words)
    package = f"git+{source.as_uri()}"  # from which pip builds a wheel
    call(sys.executable, "-m", "venv", "--without-pip", "venv")
    borrowed = next(Path("venv/lib").glob("*/site-packages")) / "dependencies.pth"
    borrowed.write_text("\n".join(site.getsitepackages()))
    call("venv/bin/python", "-m", "pip", "install", "--ignore-installed", *offline, package)
    shutil.rmtree(source)

    Path("mine.py").write_text(OWN_ENV)
    assert all(Path(f"venv/bin/rl-{script.ALGORITHM}").exists() for script in SCRIPTS)
    for tool in "play", "report", "runs", "sweep", "tune":
        assert Path(f"venv/bin/rl-{tool}").exists()
    installed = {file.relative_to(borrowed.parent) for file in borrowed.parent.rglob("*.py")}
    assert {
        x.relative_to(ROOT) for x in [*ROOT.glob("*.py"), *ROOT.glob("runtools/**/*.py")]
    } <= installed
    call("venv/bin/rl-spo", *flags(spo, "--env_id mine:Mine-v0 --run_dir spo"))
    assert read("spo/result.json")["eval_return"] > 0
    call("venv/bin/rl-play", "spo")
    call("venv/bin/rl-new", "tqc")
    assert Path("tqc.py").read_text() == text_of("tqc")


@over(SCRIPTS)
def test_the_header_asks_for_what_the_package_does(script):
    block = re.match(r"(?s)# /// script\n(.*?)# ///\n", Path(script.__file__).read_text())[1]
    header = tomllib.loads(re.sub(r"(?m)^# ?", "", block))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    project["dependencies"].remove("whatthepatch")
    assert header == {key: project[key] for key in ("requires-python", "dependencies")}
