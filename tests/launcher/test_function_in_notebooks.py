"""`strategy_utils.launch` in a real Jupyter kernel, which is reached through local sockets."""

import re
import signal
import sys
import tempfile

import psutil
import pytest

from tests.harness import EXTRAS, ROOT, Process

jupyter_client = pytest.importorskip("jupyter_client")
RECIPE = re.findall(r"```python\n(.*?)```", (ROOT / "docs/notebooks.md").read_text(), re.S)


class Notebook:
    def __init__(self, kernel, client):
        self.kernel, self.client = kernel, client

    def run(self, cell, on_output=lambda text: None):
        """What the cell shows: its output, and its value or its traceback."""
        shown = []

        def collect(message):
            content = message["content"]
            shown.append(content.get("text", "") + "\n".join(content.get("traceback", ())))
            shown.append(content.get("data", {}).get("text/plain", ""))
            on_output("".join(shown))

        reply = self.client.execute_interactive(
            cell, output_hook=collect, timeout=200, stop_on_error=False, allow_stdin=False
        )
        self.error = reply["content"].get("ename")
        assert self.kernel.family() == [self.kernel.process], "a process outlived the cell"
        return re.sub(r"\x1b\[[0-9;]*m", "", "".join(shown))

    def succeed(self, cell):
        shown = self.run(cell)
        assert not self.error, shown[-8000:]
        return shown


@pytest.fixture
def notebook(tmp_path):
    with tempfile.TemporaryDirectory() as sockets:  # A socket's path must be short.
        file, _ = jupyter_client.write_connection_file(
            f"{sockets}/kernel.json", transport="ipc", ip=f"{sockets}/ipc", key=b"test"
        )
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", file]
        with Process(command, env={"IPYTHONDIR": sockets, **EXTRAS}, cwd=tmp_path) as kernel:
            kernel.process = psutil.Process(kernel.popen.pid)
            client = jupyter_client.BlockingKernelClient(connection_file=file)
            client.load_connection_file()
            client.start_channels(hb=False)
            try:
                client.wait_for_ready(60)
                yield Notebook(kernel, client)
            finally:
                client.stop_channels()


@pytest.mark.slow
def test_the_recipe_after_tensorflow_was_used(notebook):
    notebook.succeed("import tensorflow as tf; tf.constant(1) + 1")
    notebook.succeed(RECIPE[0])
    shown = notebook.succeed(RECIPE[1])
    assert "[worker 1] strategy_utils: Cluster from strategy-utils launch: 2 workers" in shown
    assert "[worker 0] Epoch 10/10" in shown
    assert float(shown.split()[-1]) < 0.1
    assert notebook.succeed("type(model.layers[0]) is Residual") == "True"
    assert "cannot send a Sequential" in notebook.run("su.launch(lambda: model.predict(x))")
    assert "cannot send a EagerTensor" in notebook.run("su.launch(print, args=[tf.ones(1)])")


@pytest.mark.system
def test_an_interrupt_saves_and_the_kernel_goes_on(notebook, tmp_path):
    notebook.succeed(RECIPE[0])
    interrupts = []

    def interrupt_once(shown):
        if "Epoch 3/" in shown and not interrupts:
            interrupts.append(notebook.kernel.popen.send_signal(signal.SIGINT))

    shown = notebook.run(RECIPE[1].replace("(10,)", "(100_000,)"), interrupt_once)
    assert notebook.error == "KeyboardInterrupt", shown[-8000:]
    step = int(re.search(r"\[worker 0\].*Step (\d+) is saved", shown)[1])
    assert step >= 16
    assert list(tmp_path.glob(f"run/checkpoints/ckpt-{step:09d}-*"))
    assert notebook.succeed("6 * 7") == "42"


def test_a_cells_exception_shows_its_source_and_a_thread_can_launch(notebook):
    notebook.succeed("import strategy_utils as su\ndef divide(n):\n    return 1 / n  # the line")
    shown = notebook.run("su.launch(divide, args=(0,), workers=1)")
    assert notebook.error == "ZeroDivisionError"
    assert "line 3, in divide\n    return 1 / n  # the line" in shown.split("In worker 0:")[1]
    cell = """
from concurrent.futures import ThreadPoolExecutor
ThreadPoolExecutor().submit(su.launch, divide, args=(4,), workers=1).result(60)
"""
    assert notebook.succeed(cell) == "0.25"


CLASSES = """
import numpy as np
import tensorflow as tf
from tensorflow import keras
from tensorflow.keras import layers
import strategy_utils as su

keras.mixed_precision.set_global_policy("float64")

@tf.function
def tame(x):
    if tf.reduce_sum(x) > 1e9:  # Only AutoGraph can trace this, and it needs the source.
        x = x / 2
    return x

class Unregistered(layers.Layer):
    def call(self, x):
        return tame(x)

    def compute_output_shape(self, shape):
        return shape

@keras.utils.register_keras_serializable("cells")
class OnlyInTheFile(layers.Dense):
    pass

tame(tf.ones(2))
keras.Sequential([keras.Input((2,)), OnlyInTheFile(1, kernel_initializer="zeros")]).save("a.keras")
x = np.random.default_rng(0).normal(size=(256, 2))
y = x @ [[1.0], [-2.0]]

def train():
    strategy = su.get_strategy("auto")
    with su.strategy_scope(strategy):
        base = keras.models.load_model("a.keras")
        model = keras.Sequential([keras.Input((2,)), Unregistered(), base])
        model.compile(optimizer=keras.optimizers.SGD(0.05), loss="mse")
    su.fit(model, x, y, batch_size=16, epochs=6)
    return type(strategy).__name__, model
"""


@pytest.mark.system
def test_a_parameter_server_in_a_private_network_gets_what_the_cells_defined(notebook):
    notebook.succeed(CLASSES)
    notebook.succeed("name, model = su.launch(train, workers=1, ps=1, private_network=True)")
    shown = notebook.succeed("print(name, model.layers[0].dtype, *model.get_weights()[0].ravel())")
    name, dtype, *weights = shown.split()
    assert (name, dtype) == ("ParameterServerStrategyV2", "float64")
    assert list(map(float, weights)) == pytest.approx([1, -2], abs=0.02)
