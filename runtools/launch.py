"""The installed commands. Ctrl-C during their slow imports ends them without a traceback."""

import importlib
import signal
from functools import partial


def launch(module: str) -> None:
    before = signal.signal(signal.SIGINT, signal.SIG_DFL)
    main = importlib.import_module(module).main
    signal.signal(signal.SIGINT, before)
    main()


spo, ppo = partial(launch, "spo_continuous"), partial(launch, "ppo_continuous")
sac, td3, ars = partial(launch, "sac"), partial(launch, "td3"), partial(launch, "ars")
play, report = partial(launch, "runtools.play"), partial(launch, "runtools.report")
sweep, runs = partial(launch, "runtools.sweep"), partial(launch, "runtools.manage")
tune, new = partial(launch, "runtools.tune"), partial(launch, "runtools.new")
