"""Real processes for tests. Every wait has a deadline, and no process outlives its test."""

import contextlib
import importlib.util
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import portpicker
import psutil
import pytest

from tests import simulated_gpus

ROOT = Path(__file__).absolute().parent.parent
DATA = Path(os.environ.get("STRATEGY_UTILS_DATA", ROOT.parent / "shared" / "data")).absolute()
CLI = [sys.executable, "-m", "strategy_utils"]
EXTRAS = {"TEST_EXTRAS": "1"}  # See site/sitecustomize.py.
HAS_TF_RANKING = importlib.util.find_spec("tensorflow_ranking") is not None
KERAS_3 = not HAS_TF_RANKING and importlib.util.find_spec("tf_keras") is None

needs_data = pytest.mark.skipif(not DATA.is_dir(), reason=f"no ranking data at {DATA}")
needs_tf_ranking = pytest.mark.skipif(not HAS_TF_RANKING, reason="needs the ranking stack")
NO_GPUS = simulated_gpus.why_unavailable()
needs_gpus = pytest.mark.skipif(bool(NO_GPUS), reason=str(NO_GPUS))

# Name: flags for launch, flags for the script.
SETTINGS = {
    "off": ([], ["--strategy=off"]),
    "auto": ([], []),
    "one_device": ([], ["--strategy=one_device"]),
    "mirrored2": ([], ["--strategy=mirrored", "--num_cpu_devices=2"]),
    "mirrored3": ([], ["--strategy=MirroredStrategy", "--num_cpu_devices=3"]),
    "workers2": (["--workers=2"], []),
    "workers3": (["--workers=3"], ["--strategy=multi_worker_mirrored"]),
    "workers4": (["--workers=4"], []),
    "micro": ([], ["--micro_batch_size=3"]),
    "micro_mirrored": ([], ["--num_cpu_devices=2", "--micro_batch_size=2"]),
    "micro_workers": (["--workers=2"], ["--micro_batch_size=3"]),
    "micro_auto": ([], ["--micro_batch_size=auto"]),
    "ps4": (["--workers=1", "--ps=4"], []),
    "workers12": (["--workers=12"], []),
    # Absent hardware: see programs/stand_ins.py. Two workers share out a machine's four GPUs.
    "gpu": ([], ["--stand_in=one_gpu"]),
    "gpus4": ([], ["--stand_in=partly_linked_gpus"]),
    "gpus_hierarchical": ([], ["--stand_in=four_gpus", "--all_reduce_alg=hierarchical_copy"]),
    "gpus_micro": ([], ["--stand_in=partly_linked_gpus", "--micro_batch_size=1"]),
    "gpu_workers": (["--workers=2"], ["--stand_in=four_gpus"]),
    "gpu_workers_ring": (["--workers=2"], ["--stand_in=four_gpus", "--all_reduce_alg=ring"]),
    "collective": ([], ["--stand_in=collective"]),
    "tpu": ([], ["--stand_in=tpu"]),
    "ps": (["--workers=2", "--ps=1"], []),
    "ps2": (["--workers=2", "--ps=2"], []),
}


def under(setting, command, *launch_flags):
    """`command` with the flags, and the launcher if any, of one of SETTINGS."""
    cluster, flags = SETTINGS[setting]
    launcher = [*CLI, "launch", *cluster, *launch_flags, "--"] if cluster else []
    return [*launcher, *command, *flags]


def program(name):
    return [sys.executable, "-m", f"tests.programs.{name}"]


class Process:
    """A command whose output is collected, and whose descendants can be found."""

    def __init__(self, command, env=None, cwd=None):
        self._mark = uuid.uuid4().hex
        self._log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        environment = {
            **os.environ,
            "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests/site'}",
            "PYTHONUNBUFFERED": "1",
            "TEST_PROCESS_MARK": self._mark,
            **(env or {}),
        }
        if not KERAS_3 and not HAS_TF_RANKING:
            environment["TF_USE_LEGACY_KERAS"] = "1"
        self.popen = subprocess.Popen(
            list(map(str, command)),
            env=environment,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def wait(self, seconds=240):
        try:
            return self.popen.wait(seconds)
        except subprocess.TimeoutExpired:
            pytest.fail(f"Still running after {seconds} s:\n{self.output[-6000:]}")

    def wait_for(self, text, seconds=120, count=1):
        until(
            lambda: self.output.count(text) >= count or self.popen.poll() is not None, seconds, self
        )
        assert self.output.count(text) >= count, self.output[-6000:]

    def family(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_PROCESS_MARK") == self._mark:
                    found.append(process)
        return found

    def task(self, role, index):
        """One task of a launcher."""
        for process in self.family():
            config = json.loads(process.environ().get("TF_CONFIG", "{}"))
            if config.get("task") == {"type": role, "index": index}:
                return process
        raise AssertionError(f"No {role} {index}:\n{self.output[-3000:]}")

    def assert_nothing_left(self):
        until(lambda: not self.family(), 10, self)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.popen.kill()
        self.popen.wait(30)


def until(condition, seconds, process=None):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            pytest.fail(f"Not within {seconds} s.\n{process.output[-6000:] if process else ''}")
        time.sleep(0.05)


def run(command, code=0, seconds=240, **options):
    """Runs to the end, checks the exit code and that nothing is left, and returns the output."""
    with Process(command, **options) as process:
        assert process.wait(seconds) == code, process.output[-8000:]
        process.assert_nothing_left()
        return process.output


def addresses(**counts):
    return {
        role: [f"127.0.0.1:{portpicker.pick_unused_port()}" for _ in range(count)]
        for role, count in counts.items()
    }


def tf_config(cluster, role, index):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": role, "index": index}})}


class Cases:
    """Many cases in one cluster, started once for each setting. See programs/cases.py."""

    def __init__(self, module, folder, names, env=None, seconds=540):
        self._env, self._seconds = env, seconds
        self._module, self._folder, self._names, self._outputs = module, folder, names, {}

    def __call__(self, setting, name):
        """Each task's result, the chief's first. "stock" is stock Keras on one device."""
        folder, selected = self._folder / setting, self._names(setting)
        names = selected if name in selected else [name]  # A test may compare with another setting.
        key = setting, *names
        if key not in self._outputs:
            folder.mkdir(exist_ok=True)
            command = [*program("cases"), self._module, folder, *names]
            command = (
                under("off", [*command, "--stock"])
                if setting == "stock"
                else under(setting, command)
            )
            self._outputs[key] = "The cluster did not finish; see its first test."
            self._outputs[key] = run(command, seconds=self._seconds, env=self._env)
        results = [pickle.loads(p.read_bytes()) for p in sorted(folder.glob(f"{name}.*.pickle"))]
        assert results, self._outputs[key][-4000:]
        for failure, _ in results:
            assert not failure, failure
        return [value for _, value in results]


def cases_fixture(module, references=(), env=None, seconds=540):
    """A fixture that runs, for each setting, the cases that the selected tests name.

    Those among `references` also run under stock Keras. Each setting's run has `seconds` to end.
    """

    @pytest.fixture(scope="module")
    def cases(request, tmp_path_factory):
        wanted = [
            item.callspec.params
            for item in request.session.items
            if item.module is request.module and hasattr(item, "callspec")
        ]

        def names(setting):
            if setting == "stock":
                chosen = (p["case"] for p in wanted if p.get("case") in references)
            else:
                chosen = (p["case"] for p in wanted if p.get("setting") == setting)
            return list(dict.fromkeys(chosen))

        return Cases(module, tmp_path_factory.mktemp("cases"), names, env, seconds)

    return cases


def on(settings, names, core=("workers2", "ps", "ps2"), core_names=None, extra=(), slow=()):
    """Parametrises `setting` and `case`.

    The core also runs on the Keras 2 stacks. The `extra` settings are marked exhaustive, and
    the settings and names in `slow` as that.
    """
    names = [names] if isinstance(names, str) else names
    params = [
        pytest.param(
            setting,
            name,
            marks=[pytest.mark.stack]
            * (setting in (*core, *extra) and name in (core_names or names))
            + [pytest.mark.exhaustive] * (setting in extra)
            + [pytest.mark.slow] * (setting in slow or name in slow)
            + [needs_gpus] * setting.startswith("gpu"),
        )
        for setting in (*settings, *extra)
        for name in names
    ]
    return pytest.mark.parametrize(("setting", "case"), params)
