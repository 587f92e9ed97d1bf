"""Runs named cases, one after another, under the strategy that the flags choose.

A case is a function of a `Context`. Each task stores what it returns, or its traceback.
The arguments are a module, a folder and names. With `--requests`, files name the cases instead.
"""

import contextlib
import copy
import faulthandler
import functools
import gc
import importlib
import itertools
import json
import os
import pickle
import random
import sys
import time
import traceback
from pathlib import Path

import numpy as np
from absl import app, flags

import strategy_utils as su
from strategy_utils.runtime.jobs import job_of

su.define_flags()
STOCK = flags.DEFINE_bool("stock", False, "Use Keras's own loops, as the reference.")
STAND_IN = flags.DEFINE_string("stand_in", None, "A function of stand_ins.py, for the strategy.")
REQUESTS = flags.DEFINE_string("requests", None, "The folder in which harness.Cluster asks.")
IDLE_SECONDS = 3600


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


def requests_in(folder):
    """Yields each request's module, folder and name, until an empty one comes."""
    for number in itertools.count():
        path, deadline = Path(folder, str(number)), time.monotonic() + IDLE_SECONDS
        while not path.exists():
            if time.monotonic() > deadline or not path.parent.exists():
                raise TimeoutError("Nobody has asked for a case.")
            time.sleep(0.02)
        if not (request := json.loads(path.read_text())):
            return
        yield request


def unseed(python_state, numpy_generator):
    """A seed that one module's cases have set would make the tasks alike for the next one's."""
    import tensorflow as tf

    random.setstate(python_state)
    np.random.set_bit_generator(copy.deepcopy(numpy_generator))
    if tf.compat.v1.get_seed(None) != (None, None):
        tf.random.set_seed(None)


def reset_names():
    """Keras numbers its layers and metrics, and a case's names must not depend on earlier cases."""
    from tests.programs.common import KERAS_3, keras

    (importlib.import_module("keras.src.utils.naming") if KERAS_3 else keras.backend).reset_uids()


def run_case(cases, name, context):
    reset_names()
    context.folder.mkdir(exist_ok=True)
    # A case that hangs ends the cluster.
    faulthandler.dump_traceback_later(int(os.environ.get("CASE_SECONDS", 300)), exit=True)
    start = time.monotonic()
    try:
        result = None, getattr(cases, name)(context)
    except Exception:
        result = traceback.format_exc(), None
    faulthandler.cancel_dump_traceback_later()
    print(f"{name}: {time.monotonic() - start:.1f} s", result[0] or "", file=sys.stderr)
    unfinished = context.folder.with_name(f"{name}.{context.rank}.unfinished")
    unfinished.write_bytes(pickle.dumps(result))
    unfinished.rename(unfinished.with_suffix(".pickle"))


def main(argv):
    if STAND_IN.value:
        strategy = getattr(importlib.import_module("tests.programs.stand_ins"), STAND_IN.value)()
    else:
        strategy = su.get_strategy_from_flags()
    gc.freeze()  # Or every collection goes through all of TensorFlow's modules.
    gc.set_threshold(50_000)
    if REQUESTS.value:
        requests = requests_in(REQUESTS.value)
    else:
        requests = [(argv[1], argv[2], name) for name in argv[3:]]
    at_start = random.getstate(), copy.deepcopy(np.random.get_bit_generator())
    by_module = itertools.groupby(requests, lambda request: request[0])
    for number, (module, in_module) in enumerate(by_module):
        if number:
            unseed(*at_start)
        with contextlib.chdir("."):
            cases = importlib.import_module(f"tests.programs.{module}")
            for _, folder, name in in_module:
                run_case(cases, name, Context(strategy, Path(folder, name)))


if __name__ == "__main__":
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    app.run(main)
