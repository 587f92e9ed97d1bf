"""Runs named cases, one after another, under the strategy that the flags choose.

A case is a function of a `Context`. Each task stores what it returns, or its traceback.
"""

import faulthandler
import functools
import gc
import importlib
import os
import pickle
import sys
import time
import traceback
from pathlib import Path

from absl import app, flags

import strategy_utils as su
from strategy_utils.runtime.jobs import job_of

su.define_flags()
STOCK = flags.DEFINE_bool("stock", False, "Use Keras's own loops, as the reference.")
STAND_IN = flags.DEFINE_string("stand_in", None, "A function of stand_ins.py, for the strategy.")


class Context:
    def __init__(self, strategy, folder):
        self.strategy, self.folder, self.stock = strategy, folder, STOCK.value
        self.rank, self.tasks = job_of(strategy).context.rank, job_of(strategy).context.size
        self.replicas = strategy.num_replicas_in_sync if strategy else 1
        self.fit = functools.partial(self._call, "fit")
        self.evaluate = functools.partial(self._call, "evaluate")
        self.predict = functools.partial(self._call, "predict")

    def scope(self):
        if self.stock and self.strategy:
            return self.strategy.scope()
        return su.strategy_scope(self.strategy)

    def _call(self, name, model, *args, **kwargs):
        function = getattr(type(model) if self.stock else su, name)
        return function(model, *args, **{"verbose": 0, **kwargs})


def main(argv):
    module, folder, *names = argv[1:]
    if STAND_IN.value:
        strategy = getattr(importlib.import_module("tests.programs.stand_ins"), STAND_IN.value)()
    else:
        strategy = su.get_strategy_from_flags()
    cases = importlib.import_module(f"tests.programs.{module}")
    gc.freeze()  # Or every collection goes through all of TensorFlow's modules.
    gc.set_threshold(50_000)
    for name in names:
        context = Context(strategy, Path(folder, name))
        context.folder.mkdir(exist_ok=True)
        faulthandler.dump_traceback_later(
            int(os.environ.get("CASE_SECONDS", 300)), exit=True
        )  # A case that hangs ends the cluster.
        start = time.monotonic()
        try:
            result = None, getattr(cases, name)(context)
        except Exception:
            result = traceback.format_exc(), None
        print(f"{name}: {time.monotonic() - start:.1f} s", result[0] or "", file=sys.stderr)
        Path(folder, f"{name}.{context.rank}.pickle").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    app.run(main)
