"""Two-task jobs under real Slurm and Open MPI, and on two hosts, in namespaces of their own."""

import json
import re
import shlex
import socket
import sys

import pytest

from tests.harness import CLI, program
from tests.system.namespaces import isolated

pytestmark = pytest.mark.system
TRAIN = shlex.join([*CLI, "train", "--num_epochs=2"])


def assert_one_job(output, source, folder):
    assert output.count(f"Cluster from {source}: 2 workers") == 2
    assert output.count("Epoch 2/2") == 1
    assert json.loads((folder / "metrics.json").read_text())["test"]["queries"] == 64


def under_slurm(tmp_path, commands):
    """Runs shell commands beside a Slurm of one node, whose four GPUs are all /dev/null."""
    host = socket.gethostname().split(".")[0]
    settings = [
        "ClusterName=test",
        f"SlurmctldHost={host}(127.0.0.1)",
        "AuthType=auth/none",
        "CredType=cred/none",
        "SlurmUser=root",
        "ProctrackType=proctrack/linuxproc",
        "TaskPlugin=task/none",
        "MpiDefault=none",
        "GresTypes=gpu",
        "SelectType=select/cons_tres",
        "SlurmdParameters=config_overrides",
        f"StateSaveLocation={tmp_path}",
        f"SlurmdSpoolDir={tmp_path}",
        f"SlurmctldPidFile={tmp_path}/controller.pid",
        f"SlurmdPidFile={tmp_path}/node.pid",
        f"NodeName={host} NodeAddr=127.0.0.1 CPUs=4 Gres=gpu:4",
        f"PartitionName=all Nodes={host} Default=YES State=UP",
    ]
    (tmp_path / "slurm.conf").write_text("\n".join(settings) + "\n")
    for index in range(4):
        (tmp_path / f"gpu{index}").symlink_to("/dev/null")
    (tmp_path / "gres.conf").write_text(f"Name=gpu File={tmp_path}/gpu[0-3]\n")
    script = f"""
        ip address add 127.0.0.2/8 dev lo
        export SLURM_CONF={tmp_path}/slurm.conf
        slurmctld -D &> {tmp_path}/controller.log &
        slurmd -D &> {tmp_path}/node.log &
        for _ in $(seq 60); do sinfo -h | grep -q idle && break; sleep 0.5; done
        {commands}
    """
    return isolated(script, "slurmctld", "slurmd", "srun")


def test_srun(tmp_path):
    output = under_slurm(tmp_path, f"srun -n2 {TRAIN} --model_dir={tmp_path}/model")
    assert_one_job(output, "Slurm", tmp_path / "model")


def test_sruns_ways_to_bind_gpus(tmp_path):
    wrapper = """sh -c 'CUDA_VISIBLE_DEVICES=$SLURM_LOCALID "$@"' wrapper"""
    expected = {
        "--gpus=4": "False",
        "--gres=gpu:1": "False",
        "--gpus=4 --gpu-bind=closest": "False",
        "--gpus-per-task=2 --gpu-bind=closest": "False",
        "--gpus-per-task=1": "True",
        "--gpus=4 --gpu-bind=single:1": "True",
        "--gpus=4 --gpu-bind=mask_gpu:0x3,0xc": "True",
        f"--gpus=2 {wrapper}": "True",
        "--gpus=2 --gpu-bind=single:2": "UsageError",
        "--gpus=4 --gpu-bind=map_gpu:1": "UsageError",
    }
    (tmp_path / "ask.py").write_text(
        "from strategy_utils.cluster.discovery import find_cluster\n"
        "try: print('own:', find_cluster().gpus_assigned)\n"
        "except ValueError as error: print('own:', type(error).__name__)"
    )
    commands = [f"srun -n2 {flags} {sys.executable} {tmp_path}/ask.py" for flags in expected]
    answers = re.findall(r"own: (\w+)", under_slurm(tmp_path, "\n".join(commands)))
    assert answers[::2] == answers[1::2] == list(expected.values())


def test_mpirun(tmp_path):
    loopback = "--mca if_base_retain_loopback 1 --mca oob_tcp_if_include lo"
    mpirun = f"mpirun --allow-run-as-root --oversubscribe {loopback} -np 2"
    script = f"{mpirun} {TRAIN} --model_dir={tmp_path}"
    assert_one_job(isolated(script, "mpirun"), "Open MPI", tmp_path)


@pytest.mark.waits
def test_two_hosts_with_separate_disks_are_cut_off_and_resume(tmp_path):
    """Each host mounts its own folder as `disk`. The link between them is cut in mid-job."""
    for name in ("disk", "disk0", "disk1"):
        (tmp_path / name).mkdir()
    job = shlex.join([*program("job"), "--worker_hosts=10.9.0.1:2222,10.9.0.2:2222"])
    script = f"""
        cd {tmp_path}
        mkdir -p /run/netns && mount -t tmpfs none /run/netns
        ip netns add host0 && ip netns add host1
        ip link add wire netns host0 type veth peer name wire netns host1
        for i in 0 1; do
            ip -n host$i address add 10.9.0.$((i + 1))/24 dev wire
            ip -n host$i link set lo up && ip -n host$i link set wire up
        done
        task() {{
            ip netns exec host$1 sh -c "mount --bind disk$1 disk &&
                exec {job} --task_index=$1 --model_dir=disk/model --result=disk/result $2"
        }}
        export STRATEGY_UTILS_PEER_TIMEOUT=8
        task 0 --pause=0.3 &> first0 & first=$!
        task 1 --pause=0.3 &> first1 & second=$!
        for _ in $(seq 600); do grep -q 'step 9 done' first0 && break; sleep 0.1; done
        ip -n host1 link set wire down
        wait $first || wait $second || echo both failed
        ip -n host1 link set wire up
        task 1 & second=$!
        task 0 && wait $second
    """
    output = isolated(script)
    assert "both failed" in output
    assert "Lost worker 1 (10.9.0.2:2222)" in (tmp_path / "first0").read_text()
    assert "Lost worker 0 (10.9.0.1:2222)" in (tmp_path / "first1").read_text()
    assert output.count("Resuming from") == output.count("the job is complete") == 2
    assert (tmp_path / "disk0/result").exists()
    assert not list((tmp_path / "disk1").iterdir())
