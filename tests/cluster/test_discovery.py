import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strategy_utils.cluster.discovery import find_cluster
from strategy_utils.cluster.spec import Task
from strategy_utils.errors import UsageError

quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)

TWO = {"worker": ["a:1", "b:1"]}
SLURM = {
    "SLURM_PROCID": "1",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_STEP_NODELIST": "n[1-2]",
    "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
}
SAGEMAKER = {"SM_HOSTS": '["algo-1", "algo-2"]', "SM_CURRENT_HOST": "algo-2"}
INDEXED = {"JOB_COMPLETION_INDEX": "1"}


def tf_config(jobs=TWO, role="worker", index=1, **more):
    config = {"cluster": jobs, "task": {"type": role, "index": index}} | more
    return {"TF_CONFIG": json.dumps(config)}


def mpi(size=2, local_size=2, rank=1, job="7"):
    world = {"SIZE": size, "LOCAL_SIZE": local_size, "RANK": rank, "LOCAL_RANK": rank}
    return {f"OMPI_COMM_WORLD_{key}": str(n) for key, n in world.items()} | {"PMIX_NAMESPACE": job}


def test_order():
    layers = {"TF_CONFIG": tf_config(), "SageMaker": SAGEMAKER, "Open MPI": mpi(), "Slurm": SLURM}
    environ = INDEXED
    for source, variables in reversed(layers.items()):
        environ = environ | variables
        assert find_cluster(environ=environ).source == source
    assert find_cluster("x:1,y:1", 0, environ).source == "--worker_hosts"
    assert find_cluster(environ=environ | {"STRATEGY_UTILS_CLUSTER": "off"}) is None


def test_reads_the_environment_when_called_as_ray_needs(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", tf_config()["TF_CONFIG"])
    assert find_cluster().me == Task("worker", 1, "b:1")


@pytest.mark.parametrize(
    "environ",
    [
        {},
        {"TF_CONFIG": ""},
        {"TF_CONFIG": "{}"},
        tf_config({}, "master", 0, environment="cloud"),
        SAGEMAKER | {"SM_HOSTS": '["algo-2"]'},
        mpi(1, 1, 0) | SLURM,
    ],
)
def test_lone_process(environ):
    assert find_cluster("", -1, environ) is None
    assert find_cluster([], 0, environ) is None


@pytest.mark.parametrize("hosts", ["a:1, b:1", ["a:1", "b:1"]])
def test_flags(hosts):
    cluster = find_cluster(hosts, 1, {})
    assert (cluster.as_dict(), cluster.me.index) == (TWO, 1)


def test_one_host_needs_no_index():
    assert find_cluster("a:1", environ={}).is_chief


@pytest.mark.parametrize(
    ("environ", "source"),
    [
        (mpi(local_size=1), "Open MPI"),
        (SLURM, "Slurm"),
        (INDEXED, "Kubernetes indexed Job"),
        ({"PMI_SIZE": "2", "PMI_RANK": "1"}, "MPI"),
    ],
)
def test_scheduler_gives_the_index_for_worker_hosts(environ, source):
    cluster = find_cluster("a:1,b:1", environ=environ)
    assert (cluster.me, cluster.source) == (Task("worker", 1, "b:1"), source)


def test_master_is_the_chief():
    cluster = find_cluster(environ=tf_config({"master": ["m:1"], "ps": ["m:2"]} | TWO, "master", 0))
    assert cluster.is_chief
    assert list(cluster.as_dict()) == ["chief", "worker", "ps"]


def test_vertex():
    def find(jobs, role):
        task = {"type": role, "index": 0, "trial": "3", "cloud": "x"}
        return find_cluster(environ=tf_config(jobs, task=task, job={"args": ["--key=hunter2"]}))

    jobs = {"chief": ["c:1"]} | TWO
    roles = ("chief", "worker", "evaluator")
    assert [find(jobs, role).is_chief for role in roles] == [True, False, False]
    assert find(jobs, "evaluator").me == Task("evaluator", 0, "")
    assert "hunter2" not in find(jobs, "chief").describe() + repr(find(jobs, "chief"))
    assert find({"chief": ["c:1"]}, "chief").peers == ()


def test_broken_tf_config_is_not_quoted():
    with pytest.raises(UsageError, match="not valid JSON") as raised:
        find_cluster(environ={"TF_CONFIG": '{"job": "hunter2", '})
    assert "hunter2" not in str(raised.value)


def test_sagemaker_hosts_are_in_number_order():
    hosts = [f"algo-{number}" for number in range(1, 12)]
    cluster = find_cluster(environ=SAGEMAKER | {"SM_HOSTS": json.dumps(sorted(hosts))})
    assert [task.host for task in cluster.tasks] == hosts
    assert cluster.me.index == 1


def test_sagemaker_under_mpi_gives_every_task_the_first_hosts_name():
    hosts = sorted(f"algo-{number}" for number in range(1, 12))
    environ = {"SM_HOSTS": json.dumps(hosts), "SM_CURRENT_HOST": "algo-1"}
    views = [find_cluster(environ=environ | mpi(11, 1, rank)) for rank in range(11)]
    assert [(view.me.index, view.me.host) for view in views] == list(enumerate(hosts))
    assert len({view.tasks for view in views}) == 1


def test_open_mpi_on_one_host():
    first, second = (find_cluster(environ=mpi(rank=rank)) for rank in (0, 1))
    assert first.tasks == second.tasks == (first.me, second.me) == first.neighbours
    other = find_cluster(environ=mpi(job="8"))
    assert not {task.port for task in first.tasks} & {task.port for task in other.tasks}


def torchrun(rank, size=3):
    address = {"MASTER_ADDR": "head", "MASTER_PORT": "29500"}
    return {"RANK": str(rank), "WORLD_SIZE": str(size), "LOCAL_RANK": "0"} | address


def train_job(rank, size=3):
    names = {"NNODES": size, "NODE_RANK": rank, "MASTER_ADDR": "head", "MASTER_PORT": 29500}
    return {f"PET_{name}": str(n) for name, n in names.items()} | {
        "JOB_COMPLETION_INDEX": str(rank)
    }


def sky_pilot(rank, hosts="head\nb\nc\n"):
    return {"SKYPILOT_NODE_IPS": hosts, "SKYPILOT_NODE_RANK": str(rank)}


def aws_batch(rank):
    names = {"NUM_NODES": 3, "MAIN_NODE_INDEX": 1, "NODE_INDEX": [1, 0, 2][rank]}
    if rank:
        names["MAIN_NODE_PRIVATE_IPV4_ADDRESS"] = "head"
    return {f"AWS_BATCH_JOB_{name}": str(value) for name, value in names.items()}


AGENT = {"TORCHELASTIC_RUN_ID": "none"}
MPIRUN = {"OMPI_MCA_orte_hnp_uri": "7.0;tcp://10.0.0.1,172.17.0.1:4711"}


@pytest.mark.parametrize(
    ("source", "variables"),
    [
        ("torchrun", torchrun),
        ("torchrun", lambda rank: torchrun(rank) | AGENT | SLURM),
        ("torchrun", lambda rank: torchrun(rank) | SLURM),
        ("torchrun", lambda rank: torchrun(rank) | {"SM_HOSTS": '["a", "b", "c"]'}),
        ("torchrun", lambda rank: torchrun(rank) | AGENT | train_job(0, 1) | sky_pilot(0)),
        ("Kubeflow", train_job),
        ("Kubeflow", lambda rank: train_job(rank) | torchrun(rank, 24)),
        ("SkyPilot", sky_pilot),
        ("AWS Batch", aws_batch),
        ("Open MPI", lambda rank: mpi(3, 1, rank) | {"MASTER_ADDR": "head"}),
        ("MPI", lambda rank: {"PMI_SIZE": "3", "PMI_RANK": str(rank), "MASTER_ADDR": "head"}),
        (
            "Kubernetes indexed Job",
            lambda rank: {
                "JOB_COMPLETION_INDEX": str(rank),
                "WORLD_SIZE": "3",
                "MASTER_ADDR": "head",
            },
        ),
    ],
)
def test_launchers_that_give_only_the_first_host_make_one_job(source, variables):
    views = [find_cluster(environ=variables(rank)) for rank in range(3)]
    assert [(view.source, view.me.index, len(view.tasks)) for view in views] == [
        (source, rank, 3) for rank in range(3)
    ]
    assert [view.is_chief for view in views] == [True, False, False]
    assert [view.meeting_point.hosts for view in views[1:]] == [("head",)] * 2
    assert len({view.meeting_point.port for view in views} - {29500}) == 1


def test_open_mpi_on_several_hosts_meets_where_mpirun_is():
    point = find_cluster(environ=mpi(local_size=1) | MPIRUN).meeting_point
    assert point.hosts == ("10.0.0.1", "172.17.0.1")
    elsewhere = {"OMPI_MCA_orte_local_daemon_uri": "7.1;tcp://10.0.0.2:4711"}
    with pytest.raises(UsageError, match="mpirun -x MASTER_ADDR"):
        find_cluster(environ=mpi(local_size=1, rank=0) | MPIRUN | elsewhere)


@pytest.mark.parametrize(
    "environ", [train_job(0, 1), torchrun(0, 1), torchrun(0, 1) | AGENT | SLURM, sky_pilot(0, "a")]
)
def test_a_job_of_one_node_runs_alone(environ):
    assert find_cluster(environ=environ) is None


def test_variables_that_a_batch_script_exports_for_pytorch_leave_slurm_its_ranks():
    cluster = find_cluster(environ=SLURM | torchrun(0, 2))
    assert (cluster.source, cluster.me.index) == ("Slurm", 1)


@quick
@given(st.data())
def test_any_part_of_a_launchers_variables_never_makes_a_later_task_the_chief(data):
    whole = data.draw(st.sampled_from([torchrun(2), train_job(2), sky_pilot(2), aws_batch(2)]))
    sizes = [name for name in whole if name.endswith(("SIZE", "NODES", "IPS"))]
    kept = data.draw(st.sets(st.sampled_from(sorted(whole))))
    with contextlib.suppress(UsageError):
        assert find_cluster(environ={name: whole[name] for name in (*kept, *sizes)}).me.index == 2


def test_launch_wins_inside_a_slurm_step():
    environ = SLURM | tf_config({"worker": ["a:1"]}, index=0, environment="strategy-utils launch")
    assert find_cluster(environ=environ).source == "strategy-utils launch"


@pytest.mark.parametrize(
    ("flags", "environ", "assigned"),
    [
        ((), tf_config(), True),
        (("a:1,b:1", 1), {}, True),
        ((), tf_config(environment="strategy-utils launch"), False),
        ((), mpi(), False),
        (("a:1,b:1",), mpi(), False),
        ((), mpi() | {"CUDA_VISIBLE_DEVICES": "1"}, True),
    ],
)
def test_gpus_assigned(flags, environ, assigned):
    with_gpus = {"CUDA_VISIBLE_DEVICES": "0,1"} | environ
    assert find_cluster(*flags, environ=with_gpus).gpus_assigned is assigned


def test_no_gpus_assigned_without_the_variable():
    assert not find_cluster(environ=tf_config()).gpus_assigned


@pytest.mark.parametrize(
    ("flags", "environ", "message"),
    [
        (("a:1,b:1",), {}, "Pass --task_index, from 0 to 1"),
        (("a:1,b:1", 2), {}, "out of range"),
        (("a:1,b:1", -2), {}, "--task_index must be a whole number"),
        ((None, 1), {}, "needs --worker_hosts"),
        ((None, 1), tf_config(index=0), "makes this task worker 0"),
        (("a:1",), SLURM, "Slurm started 2 tasks, but --worker_hosts lists 1"),
        ((), {"STRATEGY_UTILS_CLUSTER": "of"}, "Did you mean 'off'"),
        ((), {"TF_CONFIG": "[]"}, "must be a JSON object"),
        ((), {"TF_CONFIG": "[" * 100_000}, "not valid JSON"),
        ((), {"TF_CONFIG": json.dumps(TWO)}, 'no "cluster"'),
        ((), {"TF_CONFIG": json.dumps({"cluser": TWO})}, 'no "cluster"'),
        ((), {"TF_CONFIG": json.dumps({"workers": TWO["worker"]})}, 'no "cluster"'),
        ((), tf_config({}), 'no "cluster"'),
        ((), tf_config({}, "ps", 0), 'no "cluster"'),
        ((), tf_config(task={}), 'no "type"'),
        ((), tf_config(task={"type": "worker"}), 'no "index"'),
        ((), tf_config({"worker": ["a:1"] * 10_001}), "more than 10000"),
        ((), tf_config(None, index=0, sparseCluster=TWO), "enableDynamicWorker: false"),
        ((), tf_config({"worker": ["a:1"]}, index=0) | SLURM, "each would train alone"),
        ((), {"SM_HOSTS": SAGEMAKER["SM_HOSTS"]}, "SM_CURRENT_HOST is not set"),
        ((), {"SM_HOSTS": "algo-1"}, "JSON list"),
        ((), SAGEMAKER | mpi(4, 2), "Open MPI started 4 tasks.*--worker_hosts"),
        ((), mpi(local_size=1), "Open MPI started 2 tasks.*--worker_hosts"),
        ((), mpi(10**12, 10**12), "more than 10000"),
        ((), {"OMPI_COMM_WORLD_RANK": "1"}, "OMPI_COMM_WORLD_SIZE is not set"),
        ((), {"PMI_SIZE": "4", "PMI_RANK": "0"} | SLURM, "MPI started 4 tasks"),
        ((), {"JOB_COMPLETION_INDEX": "0"}, "indexed Job.*headless Service.*--worker_hosts"),
        ((), {"WORLD_SIZE": "2", "RANK": "0"}, "Set MASTER_ADDR"),
        ((), {"WORLD_SIZE": "2", "MASTER_ADDR": "head"}, "RANK is not set"),
        ((), torchrun(3), "out of range"),
        ((), torchrun(0, 10**12), "more than 10000"),
    ],
)
def test_refusals(flags, environ, message):
    with pytest.raises(UsageError, match=message):
        find_cluster(*flags, environ=environ)


@quick
@given(st.integers(0, 1), st.integers(1, 12), st.integers(0, 3), st.randoms())
def test_every_task_sees_the_same_cluster_with_one_chief(chiefs, workers, servers, random):
    counts = [("chief", chiefs), ("worker", workers), ("ps", servers), ("evaluator", 1)]
    random.shuffle(counts)
    jobs = {role: [f"{role}-{index}:2222" for index in range(count)] for role, count in counts}
    views = [
        find_cluster(environ=tf_config(jobs, role, index))
        for role, count in counts
        for index in range(count)
    ]
    assert len({view.tasks for view in views}) == 1
    assert sum(view.is_chief for view in views) == 1
    assert [view.me.address for view in views] == [a for job in jobs.values() for a in job]


junk = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "0", "a:1"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["0", "1", "worker"]), inner),
    max_leaves=4,
)


@quick
@given(st.just(TWO) | junk, st.sampled_from(["worker", "evaluator"]) | junk, st.just(0) | junk)
def test_any_tf_config_gives_a_sound_cluster_or_a_usage_error(jobs, role, index):
    try:
        cluster = find_cluster(environ=tf_config(jobs, role, index))
    except UsageError as error:
        assert "TF_CONFIG" in str(error)
    else:
        assert cluster is None or (cluster.me in cluster.tasks) == (role == "worker")
