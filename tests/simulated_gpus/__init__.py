"""Devices of type GPU in host memory, for which TensorFlow's own placer and collectives run.

See `devices.cc`. It is compiled against the installed TensorFlow when it is first needed.
"""

import collections
import ctypes
import functools
import hashlib
import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import filelock
from packaging.version import Version

SOURCE = Path(__file__).with_name("devices.cc")
PARTLY_LINKED = "0-2,1-3"  # TensorFlow then ranks four GPUs as 0, 2, 1, 3.
WITHOUT_XLA = mock.patch("keras.Model._resolve_auto_jit_compile", lambda model: False)


def why_unavailable():
    if sys.platform != "linux" or not shutil.which("g++"):
        return "the simulated GPUs need Linux and g++"
    if Version(importlib.metadata.version("tensorflow")) < Version("2.22"):
        return "the simulated GPUs need the headers of TensorFlow 2.22 or later"
    return None


def build():
    """Returns the library's path."""
    wheel = Path(importlib.util.find_spec("tensorflow").origin).parent
    inputs = SOURCE.read_bytes() + f"{wheel} {importlib.metadata.version('tensorflow')}".encode()
    library = SOURCE.parents[2] / f".build/gpus-{hashlib.sha256(inputs).hexdigest()[:16]}.so"
    library.parent.mkdir(exist_ok=True)
    with filelock.FileLock(library.with_suffix(".lock"), timeout=400):
        if not library.exists():
            flags = [
                "-std=c++17",
                "-O1",
                "-w",
                "-DNDEBUG",
                "-shared",
                "-fPIC",
                "-DEIGEN_MAX_ALIGN_BYTES=64",
            ]
            linked = [f"-L{wheel}", "-l:libtensorflow_framework.so.2", f"-Wl,-rpath,{wheel}"]
            unfinished = library.with_suffix(".tmp")
            command = ["g++", *flags, f"-I{wheel}/include", SOURCE, "-o", unfinished, *linked]
            subprocess.run(command, check=True, timeout=300)
            unfinished.rename(library)
    return library


@functools.cache
def _library():
    return ctypes.CDLL(str(build()))


def install(count, links=""):
    """Gives this process its GPUs, before TensorFlow starts. Keras is told of no XLA or cuDNN."""
    import tensorflow as tf
    from tensorflow.python.eager import context

    _library().install(count, links.encode())
    context.context().reinitialize_physical_devices()  # `app.run` has had them listed.
    assert len(tf.config.list_physical_devices("GPU")) == count, "TensorFlow has started."
    if hasattr(tf.keras.Model, "_resolve_auto_jit_compile"):
        WITHOUT_XLA.start()
        mock.patch("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: False).start()


def counts(device):
    """Returns what one device, such as "GPU:1", has done since the last call.

    The keys are a kind and a name. The kinds are OP, HOSTOP, WAIT, and the copies H2D, D2H and D2D.
    """
    with tempfile.NamedTemporaryFile("r") as dump:
        _library().dump_counts(dump.name.encode())
        rows = [line.rstrip("\n").split("\t") for line in dump]
    done = collections.Counter()
    for kind, where, name, count, _ in rows:
        done[kind, name] += int(count) if where.endswith(device) else 0
    return done
