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

import filelock
import portpicker
import psutil
import pytest

from tests import simulated_gpus

ROOT = Path(__file__).absolute().parent.parent
DATA = Path(os.environ.get("STRATEGY_UTILS_DATA", ROOT.parent / "shared" / "data")).absolute()
CLI = [sys.executable, "-m", "strategy_utils"]
EXTRAS = {"TEST_EXTRAS": "1"}  # See site/sitecustomize.py.
# It gives a CPU the allocator of a GPU, which fails at its limit.
LIMIT = {"TF_CPU_ALLOCATOR_USE_BFC": "true", "TF_CPU_BFC_MEM_LIMIT_IN_MB": "100"}
HAS_TF_RANKING = importlib.util.find_spec("tensorflow_ranking") is not None
KERAS_3 = not HAS_TF_RANKING and importlib.util.find_spec("tf_keras") is None

needs_data = pytest.mark.skipif(not DATA.is_dir(), reason=f"no ranking data at {DATA}")
needs_tf_ranking = pytest.mark.skipif(not HAS_TF_RANKING, reason="needs the ranking stack")
NO_GPUS = simulated_gpus.why_unavailable()
needs_gpus = pytest.mark.skipif(bool(NO_GPUS), reason=str(NO_GPUS))

# Name: flags for launch, flags for the script.
SETTINGS = {
    "stock": ([], ["--strategy=off", "--stock"]),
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


def on_gpus(count, *arguments, before="pass", workers=False):
    """Returns a command of ours, for simulated GPUs. Two workers share them out."""
    program = (
        "import sys; from tests import simulated_gpus; from strategy_utils.cli import main\n"
        f"simulated_gpus.install({count}, {simulated_gpus.PARTLY_LINKED!r})\n{before}\n"
        "sys.exit(main(sys.argv[1:]))"
    )
    return under("workers2" if workers else "auto", [sys.executable, "-c", program, *arguments])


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
        time.sleep(0.02)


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


class Cluster:
    """The tasks of one setting, which run cases on request. See programs/cases.py."""

    def __init__(self, setting, env):
        self._requests, self._count = tempfile.TemporaryDirectory(), 0
        command = [*program("cases"), f"--requests={self._requests.name}"]
        self._process = Process(under(setting, command), env)
        self._seconds = int((env or {}).get("CASE_SECONDS", 300)) + 120
        self._tasks = 1  # Under parameter server only the chief runs the script.
        if len(launch_flags := SETTINGS[setting][0]) == 1:
            self._tasks = int(launch_flags[0].removeprefix("--workers="))

    def run(self, module, folder, name):
        """Returns each task's traceback and result."""
        paths = [folder / f"{name}.{rank}.pickle" for rank in range(self._tasks)]

        def is_done():
            return all(path.exists() for path in paths)

        self._ask([module, str(folder), name])
        until(
            lambda: is_done() or self._process.popen.poll() is not None,
            self._seconds,
            self._process,
        )
        assert is_done(), self._process.output[-8000:]
        return [pickle.loads(path.read_bytes()) for path in paths]

    def end(self):
        """Checks that every task exits well."""
        self._ask(None)
        with self._requests, self._process:
            assert self._process.wait() == 0, self._process.output[-8000:]
            self._process.assert_nothing_left()

    def kill(self):
        self._process.__exit__()
        self._requests.cleanup()

    def _ask(self, request):
        unfinished = Path(self._requests.name, "unfinished")
        unfinished.write_text(json.dumps(request))
        unfinished.rename(unfinished.with_name(str(self._count)))
        self._count += 1


SHARED_CLUSTERS = {}


def end_clusters(clusters, but=()):
    with contextlib.ExitStack() as stack:
        for setting in clusters.keys() - set(but):
            stack.callback(clusters.pop(setting).end)


class Cases:
    """Runs the functions of a module in programs/, each at most once in a setting."""

    def __init__(self, module, folder, env=None, shared=False):
        assert not (shared and env)
        self._module, self._folder, self._env = module, folder, env
        self._clusters = SHARED_CLUSTERS if shared else {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._clusters is not SHARED_CLUSTERS:
            end_clusters(self._clusters)

    def __call__(self, setting, name):
        """Each task's result, the chief's first. "stock" is stock Keras on one device."""
        kept = self._folder / setting / f"{name}.results"
        kept.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(kept.with_suffix(".lock"), timeout=600):
            if not kept.exists():
                failure = f"{name} has failed under {setting}. See its first test."
                kept.write_bytes(pickle.dumps((failure, None)))
                kept.write_bytes(pickle.dumps((None, self._run(setting, kept.parent, name))))
        failure, results = pickle.loads(kept.read_bytes())
        assert not failure, failure
        return results

    def _run(self, setting, folder, name):
        if setting not in self._clusters:
            self._clusters[setting] = Cluster(setting, self._env)
        try:
            results = self._clusters[setting].run(self._module, folder, name)
            for failure, _ in results:
                assert not failure, failure
        except BaseException:
            self._clusters.pop(setting).kill()  # The next case gets tasks that are in step.
            raise
        return [value for _, value in results]


def cases_fixture(module, references=(), env=None, seconds=None, shared=False):
    """Returns a fixture that gives the `Cases` of a module in programs/.

    With `shared`, they run in the clusters that other modules use too. Leave it out for cases that
    need new processes or an `env`, or that leave a job unable to go on.
    """

    @pytest.fixture(scope="module")
    def cases(tmp_path_factory):
        base = tmp_path_factory.getbasetemp()
        if "PYTEST_XDIST_WORKER" in os.environ:
            base = base.parent  # All of its processes see the results.
        folder = base / "cases" / "-".join([module, *(env or ())])
        with Cases(module, folder, env, shared) as runner:
            yield runner

    return cases


def on(
    settings,
    names,
    core=("workers2", "ps", "ps2"),
    core_names=None,
    extra=(),
    some=None,
    quick=(),
    slow=(),
):
    """Parametrises `setting` and `case`, and marks the runs of the suite that have each pair.

    Args:
      settings: Where CI runs all the cases.
      names: The cases.
      core: The settings that CI runs on Keras 2 too.
      core_names: The cases that it runs there. Left out, all.
      extra: Settings that only an exhaustive run has.
      some: For further settings, the cases that CI runs there. An exhaustive run has the others.
      quick: The cases that a plain `make test` runs in the first setting, or True for all.
    """
    names, some = [names] if isinstance(names, str) else names, some or {}
    params, all_settings = [], [*settings, *some, *extra]
    for setting in all_settings:
        for name in names:
            marks = [needs_gpus] if setting.startswith("gpu") else []
            if setting not in settings and name not in some.get(setting, ()):
                marks.append(pytest.mark.exhaustive)
            elif setting != all_settings[0] or not (quick is True or name in quick):
                marks.append(pytest.mark.slow)
            if setting in (*core, *extra) and name in (core_names or names):
                marks.append(pytest.mark.stack)
            params.append(pytest.param(setting, name, marks=marks))
    return pytest.mark.parametrize(("setting", "case"), params)
