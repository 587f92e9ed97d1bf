"""Real launchers on several hosts, which are network namespaces on one bridge."""

import pickle
import re
import shlex
import sys

import numpy as np
import pytest

from tests.harness import KERAS_3, ROOT, program, run
from tests.system.namespaces import isolated

pytestmark = pytest.mark.system
TORCHRUN = str(ROOT / ".venv/torch/bin/torchrun")


def on_hosts(folder, count, script, *tools):
    """In the script, `./on hostN COMMAND` runs a command on a host, as ssh would."""
    names = [f"10.9.0.{number + 1} host{number}" for number in range(count)]
    (folder / "hosts").write_text("\n".join(["127.0.0.1 localhost", *names, ""]))
    (folder / "on").write_text(
        "#!/bin/sh\nhost=$1; shift\n"
        'exec ip netns exec $host unshare --uts sh -c "hostname $host; $*"\n'
    )
    (folder / "on").chmod(0o755)
    network = f"""
        cd {folder}
        mount --bind hosts /etc/hosts
        mkdir -p /run/netns && mount -t tmpfs none /run/netns
        ip link add hub type bridge && ip link set hub up
        for i in $(seq 0 {count - 1}); do
            ip netns add host$i
            ip link add port$i type veth peer name wire netns host$i
            ip link set port$i master hub up
            ip -n host$i address add 10.9.0.$((i + 1))/24 dev wire
            ip -n host$i link set lo up && ip -n host$i link set wire up
        done
        await() {{
            for _ in $(seq 900); do eval "$1" && return; sleep 0.1; done
            tail -n 30 log*; false
        }}
    """
    return isolated(network + script, *tools)


MEET = """
from strategy_utils.cluster import discovery, rendezvous
cluster = rendezvous.with_addresses(discovery.find_cluster(), 30)
print(f"task {cluster.me.index} sees {[task.host for task in cluster.tasks]}")
"""


def test_open_mpi_on_two_hosts_needs_no_addresses(tmp_path):
    (tmp_path / "meet.py").write_text(MEET)
    mpirun = f"mpirun --allow-run-as-root --bind-to none --mca plm_rsh_agent {tmp_path}/on"
    script = f"./on host0 {mpirun} -x PYTHONPATH -H host0:2,host1:1 {sys.executable} meet.py"
    output = on_hosts(tmp_path, 2, script, "mpirun")
    hosts = "['10.9.0.1', '10.9.0.1', '10.9.0.2']"
    assert sorted(re.findall(r"task (\d) sees (\[.*?\])", output)) == [(n, hosts) for n in "012"]


@pytest.mark.exhaustive
def test_a_job_outlives_a_partition(tmp_path):
    job = shlex.join([*program("job"), "--pause=0.1"])
    script = f"""
        export SKYPILOT_NODE_IPS=$'10.9.0.1\\n10.9.0.2'
        SKYPILOT_NODE_RANK=0 ./on host0 {job} &> log0 & first=$!
        SKYPILOT_NODE_RANK=1 ./on host1 {job} &> log1 & second=$!
        await "grep -q 'step 5 done' log0"
        # The chief's replies are lost first, so that one is under way when the network parts.
        replies="ipproto tcp sport 29811 blackhole"
        ip -n host0 rule add $replies; sleep 1
        ip link set port1 down; ip -n host0 rule del $replies
        sleep 24; ip link set port1 up
        wait $first && wait $second || true
        cat log0 log1
    """
    output = on_hosts(tmp_path, 2, script)
    assert output.count("Cluster from SkyPilot: 2 workers") == 2
    assert output.count("the job is complete") == 2, output


@pytest.mark.exhaustive
@pytest.mark.skipif(not KERAS_3, reason="model.fit is ours on Keras 3")
def test_the_manuals_script_runs_under_its_torchrun_command(tmp_path):
    """It needs `make .venv/torch/installed`."""
    manual = (ROOT / "docs/clusters.md").read_text()
    (tmp_path / "train.py").write_text(re.search("```python\n(.*?)```", manual, re.S)[1])
    flags = re.search(r"^torchrun (.*) train.py$", manual, re.M)[1].replace("alpha", "host0")
    command = f"{TORCHRUN} {flags} --no-python {sys.executable} train.py"
    script = f"./on host0 {command} & first=$!; ./on host1 {command}; wait $first"
    output = on_hosts(tmp_path, 2, script, TORCHRUN)
    assert output.count("Cluster from torchrun: 2 workers") == 2
    assert output.count("Epoch 5/5") == 1
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["model.keras"]


@pytest.mark.exhaustive
def test_an_elastic_job_loses_a_node_takes_one_back_and_ends_at_one_devices_weights(tmp_path):
    """It needs `make .venv/torch/installed`."""
    job = [*program("job"), "--epochs=12", "--sgd"]
    torchrun = [
        *(TORCHRUN, "--nnodes=2:3", "--max-restarts=5", "--rdzv-backend=c10d", "--rdzv-id=job"),
        *("--rdzv-endpoint=host0:29400", "--rdzv-conf=last_call_timeout=8", "--no-python"),
    ]
    # While `slow` exists, steps take long enough for the hosts to come and go.
    flags = ["--model_dir=model", "--result=result", "--pause=1", "--pause_while=slow"]
    script = f"""
        start() {{ ./on host$1 exec {shlex.join([*torchrun, *job, *flags])} &>> log$1 & }}
        trains() {{ sed -n '/Cluster from/h; /Cluster from/!H; ${{x;p}}' log0 | tr '\\n' ' ' |
            grep -q "torchrun: $1 workers.* done .* done .* done .* done .* done"; }}
        export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1  # Or a node that joins later waits for ever.
        touch slow
        start 0; first=$!; start 1; second=$!; start 2
        await "trains 3"
        kill -9 $(ip netns pids host2)
        await "trains 2"
        start 2; third=$!
        await "trains 3"
        rm slow
        wait $first && wait $second && wait $third || {{ tail -n 30 log*; false; }}
    """
    on_hosts(tmp_path, 3, script, TORCHRUN)
    run([*job, "--strategy=off", f"--result={tmp_path}/alone"])
    log = (tmp_path / "log0").read_text()
    assert re.search("32+3+$", "".join(re.findall(r"torchrun: (\d) workers", log)))
    assert log.count("Resuming from") >= 2
    alone, elastic = (pickle.loads((tmp_path / name).read_bytes()) for name in ("alone", "result"))
    np.testing.assert_allclose(elastic["weights"], alone["weights"], atol=1e-5)
