"""`get_strategy`, the flags and the output helpers, in this process."""

import inspect
import json
import os
import sys
from unittest import mock

import pytest
import tensorflow as tf
from absl import flags

import strategy_utils as su
from strategy_utils.cluster import peers
from strategy_utils.cluster.spec import Cluster
from strategy_utils.runtime import devices
from strategy_utils.runtime.jobs import job_of
from strategy_utils.startup import joining
from tests.harness import addresses, needs_tf_ranking, run, tf_config

pytestmark = pytest.mark.stack
Resolver = tf.distribute.cluster_resolver.SimpleClusterResolver


@pytest.fixture(autouse=True)
def started():
    tf.zeros(1)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (None, type(None)),
        ("OFF", type(None)),
        ("auto", type(tf.distribute.get_strategy())),
        ("one_device", tf.distribute.OneDeviceStrategy),
        (su.MIRRORED_STRATEGY, tf.distribute.MirroredStrategy),
        ("Mirrored", tf.distribute.MirroredStrategy),
        (su.MWMS_STRATEGY, tf.distribute.MultiWorkerMirroredStrategy),
    ],
)
def test_late_and_repeated_calls_give_real_strategies(name, kind):
    for _ in range(2):
        strategy = su.get_strategy(name)
        assert type(strategy) is kind
        assert su.is_chief(strategy)
        assert su.get_output_filepath("out", strategy) == "out"
    if name == su.MWMS_STRATEGY:
        assert strategy.cluster_resolver.task_type is None


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("MiroredStrategy", {}, "Did you mean 'MirroredStrategy'.*Choices: "),
        ("mirrored", {"num_gpus": 64}, "--num_gpus=64, but TensorFlow sees .*doctor"),
        ("auto", {"num_gpus": 64}, "--num_gpus=64, but"),
        ("mirrored", {"num_cpu_devices": 50}, "too late"),
        ("mirrored", {"num_cpu_devices": 100_000}, "more than the limit of 256"),
        ("one_device", {"num_cpu_devices": 2}, "does not apply"),
        ("mirrored", {"all_reduce_alg": "nccl", "num_cpu_devices": 1}, "needs GPUs"),
        ("mirrored", {"all_reduce_alg": "ring"}, "Unknown --all_reduce_alg"),
        ("off", {"all_reduce_alg": "ring"}, "does not apply"),
        (su.PS_STRATEGY, {}, "needs a cluster with chief, worker and ps"),
        ("tpu", {"tpu": "local"}, "No TPU could be used"),
        ("auto", {"worker_hosts": "127.0.0.1:1,127.0.0.1:2", "task_index": 0}, "comes too late"),
        ("auto", {"worker_hosts": "127.0.0.1:1,127.0.0.1:1", "task_index": 0}, "duplicate address"),
        ("auto", {"worker_hosts": "127.0.0.1:1,127.0.0.1:2", "task_index": 2}, "out of range"),
    ],
)
def test_refusals(name, options, message):
    with pytest.raises(ValueError, match=message):
        su.get_strategy(name, **options)


def parsed(*arguments, values=None):
    values = flags.FlagValues() if values is None else values
    su.define_flags(values)
    values(["program", *arguments])
    return values


def test_flags_and_their_alias():
    strategy = su.get_strategy_from_flags(parsed("--distribution_strategy=one_device"))
    assert isinstance(strategy, tf.distribute.OneDeviceStrategy)
    with mock.patch.object(tf.debugging, "set_log_device_placement") as placement:
        strategy = su.get_strategy_from_flags(parsed("--log_device_placement"))
    assert strategy is tf.distribute.get_strategy()
    placement.assert_called_once_with(True)


@pytest.mark.parametrize("name", ["strategy", "distribution_strategy"])
def test_a_programs_own_flag_is_used_as_it_is(name):
    values = flags.FlagValues()
    flags.DEFINE_enum(name, "MirroredStrategy", ["MirroredStrategy"], "Ours.", values)
    assert isinstance(
        su.get_strategy_from_flags(parsed(values=values)), tf.distribute.MirroredStrategy
    )


def test_importing_defines_no_flag_and_loads_no_tensorflow():
    code = "import sys, strategy_utils; from absl import flags; strategy_utils.define_flags;"
    assert (
        run(
            [
                sys.executable,
                "-c",
                code + "print('strategy' in flags.FLAGS, 'tensorflow' in sys.modules)",
            ]
        )
        == "False False\n"
    )


def test_a_one_machine_strategy_in_a_cluster_is_reported(monkeypatch, caplog):
    monkeypatch.setenv("TF_CONFIG", tf_config(addresses(worker=2), "worker", 1)["TF_CONFIG"])
    with pytest.raises(su.UsageError, match="every task would train alone"):
        su.get_strategy_from_flags(parsed("--strategy=mirrored"))
    assert isinstance(su.get_strategy(su.MIRRORED_STRATEGY), tf.distribute.MirroredStrategy)
    assert "every task would train alone" in caplog.text


def test_an_evaluator_is_never_the_chief(monkeypatch, tmp_path):
    monkeypatch.setattr(joining, "joined", {})
    monkeypatch.setattr("strategy_utils.runtime.jobs._jobs", {})
    monkeypatch.setenv("TF_CONFIG", "{ignored, because a resolver is given")
    resolver = Resolver(tf.train.ClusterSpec(addresses(worker=2)), task_type="evaluator", task_id=0)
    strategy = su.get_strategy(su.MWMS_STRATEGY, resolver)
    assert not su.is_chief(strategy)
    assert su.get_output_filepath(str(tmp_path), strategy) == f"{tmp_path}/workertemp_evaluator_0"


@pytest.mark.parametrize("name", ["off", "mirrored"])
def test_a_one_machine_job_may_have_an_evaluator(name, monkeypatch, caplog):
    monkeypatch.setattr(joining, "joined", {})
    monkeypatch.setattr("strategy_utils.runtime.jobs._jobs", {})
    cluster = addresses(chief=1, evaluator=1)
    for role in cluster:
        monkeypatch.setenv("TF_CONFIG", tf_config(cluster, role, 0)["TF_CONFIG"])
        strategy = su.get_strategy_from_flags(parsed(f"--strategy={name}"))
        assert su.is_chief(strategy) == (role == "chief")
    assert peers.probe(job_of(strategy).context.cluster.chief) == peers.STARTING
    assert "train alone" not in caplog.text
    joining._listeners.close()


def test_an_unused_gpu_gives_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(devices, "_warned_of_unused_gpu", False)
    monkeypatch.setattr(devices.doctor, "unused_gpu", lambda: "The driver is too old.")
    monkeypatch.setattr(
        tf.config,
        "list_physical_devices",
        lambda kind, real=tf.config.list_physical_devices: real(kind) * (kind == "CPU"),
    )
    su.get_strategy("auto")
    su.get_strategy("auto")
    assert caplog.text.count("The driver is too old.") == 1


@pytest.fixture
def four_gpus(monkeypatch):
    """Stands in for TensorFlow's device settings on a machine with 4 GPUs and 8 cores."""
    config = mock.Mock()
    config.get_visible_devices.return_value = ["a", "b", "c", "d"]
    config.get_logical_device_configuration.return_value = None
    config.experimental.get_memory_growth.return_value = None
    config.threading.get_intra_op_parallelism_threads.return_value = 0
    monkeypatch.setattr(devices, "tf", mock.Mock(config=config))
    monkeypatch.setattr(
        devices.psutil.Process, "cpu_affinity", lambda self: range(8), raising=False
    )
    return config


def test_tasks_on_one_machine_get_separate_gpus_and_a_share_of_the_threads(four_gpus):
    cluster = Cluster.from_dict(
        {"worker": ["here:1", "there:1", "here:2"]}, "worker", 2, "TF_CONFIG"
    )
    devices.share_machine(cluster, cluster.trainers)
    four_gpus.set_visible_devices.assert_called_once_with(["c", "d"], "GPU")
    four_gpus.threading.set_intra_op_parallelism_threads.assert_called_once_with(4)
    crowded = Cluster.from_dict(addresses(worker=5), "worker", 0, "TF_CONFIG")
    with pytest.raises(su.UsageError, match="5 tasks share this machine's 4 GPU"):
        devices.share_machine(crowded, crowded.trainers)


@pytest.mark.parametrize(("host", "hides"), [("here", True), ("there", False)])
def test_an_evaluator_leaves_the_gpus_to_the_trainers_beside_it(
    four_gpus, monkeypatch, host, hides
):
    monkeypatch.setattr(joining, "joined", {})
    monkeypatch.setattr("strategy_utils.runtime.jobs._jobs", {})
    jobs = {"worker": ["here:1"], "evaluator": [f"{host}:2"]}
    joining.as_evaluator(Cluster.from_dict(jobs, "evaluator", 0, "TF_CONFIG"), 1)
    assert four_gpus.set_visible_devices.mock_calls == [mock.call([], "GPU")] * hides


def test_gpu_memory_grows_unless_the_user_has_chosen(four_gpus):
    devices.grow_gpu_memory()
    assert four_gpus.experimental.set_memory_growth.call_count == 4
    four_gpus.experimental.get_memory_growth.return_value = False
    devices.grow_gpu_memory()
    assert four_gpus.experimental.set_memory_growth.call_count == 4


@pytest.mark.parametrize("tpu", ["local", "my-tpu", "grpc://tpu.invalid:8470"])
def test_a_tpu_is_resolved_connected_and_initialised_once(tpu, monkeypatch):
    stand_in = mock.Mock()
    monkeypatch.setattr("strategy_utils.runtime.tpu.tf", stand_in)
    monkeypatch.setattr("strategy_utils.runtime.tpu._tpus", {})
    monkeypatch.setattr("strategy_utils.api.own_loops.run_under", lambda strategy: None)
    assert su.get_strategy(su.TPU_STRATEGY, tpu=tpu) is su.get_strategy("tpu", tpu=tpu)
    resolver = stand_in.distribute.cluster_resolver.TPUClusterResolver.return_value
    assert stand_in.mock_calls == [
        mock.call.distribute.cluster_resolver.TPUClusterResolver(tpu=tpu),
        mock.call.config.experimental_connect_to_cluster(resolver),
        mock.call.tpu.experimental.initialize_tpu_system(resolver),
        mock.call.distribute.TPUStrategy(resolver),
    ]


def worker(role, index, **counts):
    """A multi-worker strategy as one task sees it, without the other tasks."""
    strategy = mock.Mock(spec=tf.distribute.MultiWorkerMirroredStrategy)
    strategy.cluster_resolver = Resolver(
        tf.train.ClusterSpec(addresses(**counts)), task_type=role, task_id=index
    )
    return strategy


def test_output_filepath(tmp_path):
    out = str(tmp_path)
    assert su.get_output_filepath(out, worker("worker", 0, worker=2)) == out
    assert (
        su.get_output_filepath(out, worker("worker", 0, chief=1, worker=1)) == f"{out}/workertemp_0"
    )
    model = su.get_output_filepath(f"{out}/model.keras", worker("worker", 1, worker=2))
    assert model == f"{out}/workertemp_1/model.keras"
    assert sorted(os.listdir(out)) == ["workertemp_0", "workertemp_1"]


def test_output_path_replaces_a_folder_whole(tmp_path):
    for name in ("old", "new"):
        with su.output_path(tmp_path / "export", None) as path:
            os.makedirs(f"{path}/assets")
            with open(f"{path}/assets/{name}", "w") as file:
                json.dump({}, file)
    assert [str(path.relative_to(tmp_path)) for path in sorted(tmp_path.rglob("*"))] == [
        "export",
        "export/.written.json",
        "export/assets",
        "export/assets/new",
    ]


def test_output_path_deletes_nothing_through_a_link(tmp_path):
    (tmp_path / "served").mkdir()
    (tmp_path / "served/model").write_text("in use")
    (tmp_path / "linked").symlink_to(tmp_path / "served")
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/assets").symlink_to(tmp_path / "served")
    for name in ("linked", "folder"):
        with su.output_path(tmp_path / name, None) as path:
            os.makedirs(f"{path}/assets")
        assert [path.name for path in (tmp_path / name).rglob("*")] == ["assets"]
        assert (tmp_path / "served/model").read_text() == "in use"


def test_output_path_puts_the_old_folder_back_if_the_new_cannot_be_moved(tmp_path, monkeypatch):
    def rename(source, target, real=tf.io.gfile.rename, **options):
        if ".partial" in source:
            raise KeyboardInterrupt
        real(source, target, **options)

    (tmp_path / "export/old").mkdir(parents=True)
    monkeypatch.setattr(tf.io.gfile, "rename", rename)
    with pytest.raises(KeyboardInterrupt), su.output_path(tmp_path / "export", None) as path:
        os.mkdir(path)
    names = [path.name.partition("-")[0] for path in sorted(tmp_path.rglob("*"))]
    assert names == [".export.partial", "export", "export", "old"]


@needs_tf_ranking
def test_side_by_side_with_tf_ranking(tmp_path):
    import tensorflow_ranking as tfr

    theirs, out = tfr.keras.strategy_utils, str(tmp_path)
    for name in ("MIRRORED_STRATEGY", "MWMS_STRATEGY", "TPU_STRATEGY", "PS_STRATEGY"):
        assert getattr(su, name) == getattr(theirs, name)
    for name in ("get_strategy", "strategy_scope", "get_output_filepath"):
        arguments = list(inspect.signature(getattr(theirs, name)).parameters)
        assert list(inspect.signature(getattr(su, name)).parameters)[: len(arguments)] == arguments
    for name in (None, su.MIRRORED_STRATEGY, su.MWMS_STRATEGY):
        seen = []
        for module in (su, theirs):
            strategy = module.get_strategy(name)
            with module.strategy_scope(strategy) as entered:
                replicas = tf.distribute.get_strategy().num_replicas_in_sync
                seen.append([type(strategy), entered is None, replicas, type(tf.Variable(1.0))])
            seen[-1].append(module.get_output_filepath(out, strategy))
        assert seen[0] == seen[1]
    for module in (su, theirs):
        with pytest.raises(ValueError, match=r"Unknown|Unsupported"), module.NullContextManager():
            module.get_strategy("NoSuchStrategy")
    for task in (
        worker("chief", 0, chief=1, worker=2),
        worker("worker", 0, chief=1, worker=2),
        worker("worker", 1, worker=2),
    ):
        assert su.get_output_filepath(out, task) == theirs.get_output_filepath(out, task)
    # The two differences.
    assert theirs.get_output_filepath(out, worker("worker", 0, worker=2)) == f"{out}/workertemp_0"
    assert (
        theirs.get_output_filepath(f"{out}/m.h5", worker("worker", 1, worker=2))
        == f"{out}/m.h5/workertemp_1"
    )
