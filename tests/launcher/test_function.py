"""`strategy_utils.launch` from scripts, most of which need no TensorFlow."""

import signal
import subprocess
import sys
import textwrap

import pytest

import strategy_utils as su
from tests.harness import Process, run, until

PRELUDE = """
import json, os, signal, sys, threading, time, traceback
import strategy_utils as su

def me():
    return "{type} {index}".format(**json.loads(os.environ["TF_CONFIG"])["task"])
"""


@pytest.fixture
def script(tmp_path):
    def write(text):
        (tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(text))
        return [sys.executable, tmp_path / "script.py"]

    return write


def test_the_chiefs_result_comes_back_in_the_callers_own_class(script, tmp_path):
    (tmp_path / "neighbour.py").write_text("def double(x): return 2 * x")
    command = script("""
        import neighbour
        UNIT = "m"

        class Length:
            def __str__(self):
                return f"{self.task}: {self.size} {UNIT} {self.argv}"

        def measure(size):
            print("hello")
            length = Length()
            length.task, length.size, length.argv = me(), neighbour.double(size), sys.argv[1:]
            return length if length.task in ("worker 0", "chief 0") else threading.Lock()

        results = su.launch(measure, args=(3,)), su.launch(measure, args=[4], workers=1, ps=1)
        UNIT = "km"
        print(*results, type(results[0]) is Length, su.launch(sys.exit, workers=1))
    """)
    output = run([*command, "--flag"])
    assert "[worker 1] hello" in output
    assert "worker 0: 6 km ['--flag'] chief 0: 8 km ['--flag'] True None" in output


def test_the_first_exception_is_raised_with_its_traceback_and_cause(script):
    command = script("""
        import atexit

        class BadRow(Exception):
            def __init__(self, row, why):
                super().__init__(f"row {row}: {why}")
                self.row = row

        def read(path):
            if me() == "worker 0":  # It fails because of the other, and exits before it.
                while not os.path.exists(path):
                    time.sleep(0.05)
                time.sleep(0.1)
                raise RuntimeError("lost a peer")
            atexit.register(time.sleep, 600)
            atexit.register(open, path, "w")
            try:
                int("seven")
            except ValueError as cause:
                raise BadRow(7, "not a number") from cause

        try:
            su.launch(read, args=(__file__ + ".failed",))
        except BadRow as error:
            print("caught", error, error.row, traceback.format_exc())
    """)
    _, shown = run(command).split("caught row 7: not a number 7 ")
    assert "In worker 1:" in shown
    assert "ValueError: invalid literal" in shown
    assert 'in read\n    raise BadRow(7, "not a number") from cause' in shown


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("os.kill(os.getpid(), 9)", "ClusterError: worker 0 was killed by SIGKILL."),
        ("sys.exit('no data')", "ClusterError: worker 0 exited with code 1. Its last output:\n  |"),
        ("raise KeyError(threading.Lock())", "StrategyUtilsError: KeyError, which cannot be"),
        ("return threading.Lock()", "UsageError: The function ran, but its result cannot be"),
    ],
)
def test_other_endings_are_errors_that_say_why(script, body, expected):
    output = run(script(f"def work(): {body}\nsu.launch(work, workers=1)"), 1)
    assert f"\nstrategy_utils.errors.{expected}" in output


def test_restarts_forget_earlier_errors_and_bad_usage_has_none(script, tmp_path):
    command = script("""
        def work(name, kind, failures):
            with open(name, "a") as file:
                file.write("x")
            if (attempt := os.path.getsize(name)) <= failures:
                raise kind(f"attempt {attempt}")
            return attempt if name != "killed" else os._exit(3)

        for args in [
            ("heals", OSError, 1), ("stays", OSError, 9), ("usage", su.UsageError, 9),
            ("killed", OSError, 1),
        ]:
            try:
                print("result", su.launch(work, args=args, workers=1, max_restarts=1))
            except Exception as error:
                print("result", repr(error))
    """)
    lines = run(command, cwd=tmp_path).splitlines()
    assert [line.removeprefix("result ") for line in lines if line.startswith("result")] == [
        "2",
        "OSError('attempt 2')",
        "UsageError('attempt 1')",
        "ClusterError('worker 0 exited with code 3.')",
    ]


def test_threads_launch_side_by_side(script):
    command = script("""
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(2) as pool:
            print(list(pool.map(lambda n: su.launch(lambda: n * n, workers=1), [2, 3], timeout=60)))
    """)
    assert "[4, 9]" in run(command)


@pytest.mark.parametrize(
    ("number", "code"),
    [(signal.SIGINT, -signal.SIGINT), (signal.SIGTERM, 143), (signal.SIGKILL, -signal.SIGKILL)],
)
def test_a_signal_leaves_no_process_and_no_file(script, tmp_path, number, code):
    command = script("""
        def work():
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: (print("saved"), sys.exit(143)))
            print("ready")
            time.sleep(600)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        su.launch(work, max_restarts=3)
    """)
    (scratch := tmp_path / "scratch").mkdir()
    with Process(command, env={"TMPDIR": str(scratch)}) as job:
        job.wait_for("ready", count=2)
        assert list(scratch.iterdir())
        job.popen.send_signal(number)
        assert job.wait(30) == code
        job.assert_nothing_left()
        until(lambda: not list(scratch.iterdir()), 10, job)
        assert job.output.count("] saved") == (0 if number == signal.SIGKILL else 2)


def test_a_task_that_is_killed_unsaved_is_not_reported_as_preempted(script):
    command = script("""
        def work():
            signal.signal(signal.SIGTERM, lambda *_: print("still saving"))
            print("ready")
            time.sleep(600)

        su.launch(work, workers=1)
    """)
    with Process(command) as job:
        for text in ("ready", "still saving"):
            job.wait_for(text)
            job.popen.terminate()
        assert job.wait(30) == 1
        assert "ClusterError: Stopped by SIGTERM, and a task was killed" in job.output


@pytest.mark.stack
@pytest.mark.system
def test_every_keras_sends_its_settings_and_gets_a_model_back(script):
    command = script("""
        import numpy as np
        import tensorflow as tf
        from tensorflow import keras

        @tf.function
        def double(x):
            return 2 * x

        @keras.utils.register_keras_serializable("mine")
        class Double(keras.layers.Layer):
            def call(self, x):
                return double(x)

        def build():
            model = keras.Sequential([keras.Input((1,)), Double()])
            return keras.utils.get_registered_name(Double), model

        double(1.0)
        keras.backend.set_floatx("float64")
        name, model = su.launch(build, workers=1)
        print("result", name, model.layers[0].dtype, model(np.ones((1, 1))).numpy())
        su.launch(print, args=[model])
    """)
    output = run(command, 1)
    assert "result mine>Double float64 [[2.]]" in output
    assert "launch cannot send a Sequential" in output


def test_a_module_that_launches_as_it_is_imported_is_refused(script, tmp_path):
    text = "import strategy_utils\ndef work(): pass\nstrategy_utils.launch(work, workers=1)"
    (tmp_path / "unguarded.py").write_text(text)
    assert "UsageError: launch was called while" in run(script("import unguarded"), 1, seconds=60)


def test_a_private_network_is_shared_by_the_tasks_and_not_by_the_caller(script):
    if subprocess.run(["sh", "-c", "unshare -rn true"], timeout=30, check=False).returncode:
        pytest.skip("network namespaces are not allowed here")
    command = script("""
        def network():
            print(os.readlink("/proc/self/ns/net"))

        network()
        su.launch(network, private_network=True)
        network()
    """)
    before, first, second, after = (line.split()[-1] for line in run(command).splitlines())
    assert before == after != first == second


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (None, {}, "needs a function, not a NoneType"),
        (print, {"args": "path"}, r"args=\(x,\)"),
        (print, {"workers": 0}, "workers must be a whole number from 1 up"),
        (print, {"ps": 1.5}, "ps must be"),
        (print, {"max_restarts": -1}, "max_restarts must be"),
        (print, {"workers": 5000}, "At most 1024"),
        (print, {"args": [(n for n in "ab")]}, "cannot send.*'generator'.*inside the function"),
    ],
)
def test_bad_arguments(function, options, message):
    with pytest.raises(su.UsageError, match=message):
        su.launch(function, **options)
