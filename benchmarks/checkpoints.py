"""What checkpoints cost in memory and in time.

Run as `python -m benchmarks.checkpoints [pause|large_model|large_table]`.
"""

import functools
import pickle
import statistics
import sys
import tempfile
import time
from pathlib import Path

import strategy_utils as su
from benchmarks.tiny import or_tiny
from tests.harness import program, run, under

WIDTH = or_tiny(2236, 2)


def result_of(setting, module, case, *launch_flags):
    with tempfile.TemporaryDirectory() as folder:
        run(under(setting, [*program("cases"), module, folder, case], *launch_flags), seconds=900)
        failure, result = pickle.loads(Path(folder, f"{case}.0.pickle").read_bytes())
    assert not failure, failure
    return result


def timings():
    """On two workers with 200 MB of weights: median seconds, as the chief sees them."""
    strategy = su.get_strategy("auto")
    import tensorflow as tf

    from strategy_utils.checkpoint import files, saver
    from strategy_utils.runtime.jobs import job_of
    from strategy_utils.training import consistency

    with su.strategy_scope(strategy):
        wide = [tf.keras.layers.Dense(WIDTH, use_bias=False) for _ in range(10)]
        model = tf.keras.Sequential([tf.keras.Input((WIDTH,)), *wide])
        model.compile()
    job, weights = job_of(strategy), [weight.value for weight in model.weights]

    def update():
        for weight in weights if job.context.is_chief else ():
            weight.values[0].assign_sub(nothing)

    def seconds(*actions):
        job.communicator.all_gather_object("timing")
        start = time.perf_counter()
        return [action() or time.perf_counter() - start for action in actions]

    nothing, times = tf.zeros(weights[0].shape), []
    with tempfile.TemporaryDirectory() as folder:
        writer = saver.Saver(files.Checkpoints(folder), job, None)
        writer.watch(weights, [])
        for step in range(9):
            save = functools.partial(writer.save, step, 0, {"weights": weights}, [])
            # The update after a save must copy what the writer still holds.
            _, stopped, _ = seconds(save, update, writer.wait)
            _, written = seconds(save, writer.wait)
            (compared,) = seconds(functools.partial(consistency.check_after_steps, job, model))
            times.append((stopped - seconds(update)[0], written, compared))
    return [statistics.median(each) for each in zip(*times, strict=True)]


def pause():
    stopped, written, compared = su.launch(timings)
    print(f"200 MB: training stops for {stopped:.2f} s, and the write takes {written:.2f} s")
    print(f"200 MB: comparing two workers' weights takes {compared:.2f} s")


def large_model():
    for setting in ("off", "workers2", "ps"):
        added, log, _ = result_of(setting, "operating", "memory_of_a_large_model")
        assert "Resuming" in str(log), log
        saving, restoring = (f"{each / 1e9:.2f} GB" for each in added)
        print(f"2.5 GB, {setting}: saving adds {saving}, restoring and saving {restoring}")


def large_table():
    for setting in ("workers4", "ps4"):
        _, log, peaks = result_of(setting, "tables", "four_gigabytes", "--max_restarts=1")
        assert "Resuming" in str(log), log
        print(f"4 GB of table and slots, {setting}: no task above {max(peaks) / 1e9:.2f} GB")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (pause, large_model, large_table)}
    for name in sys.argv[1:] or or_tiny(parts, ["pause"]):
        parts[name]()
