"""A job on loopback addresses, seen from a second host, which is a network namespace."""

import json
import sys

import pytest

from tests.system.test_several_hosts import on_hosts

pytestmark = pytest.mark.system
PORTS = [21000, 21001, 21002]
# It may read the interpreter's files, wherever they are, and has no right over the network.
ORDINARY_USER = (
    "setpriv --reuid=65534 --regid=65534 --clear-groups "
    "--inh-caps=-all,+dac_override --ambient-caps=-all,+dac_override"
)

JOB = """
import os, socket, time, numpy as np, strategy_utils as su
strategy = su.get_strategy("auto")
import tensorflow as tf
with su.strategy_scope(strategy):
    model = tf.keras.Sequential([tf.keras.Input((2,)), tf.keras.layers.Dense(1)])
    model.compile("sgd", "mse")
su.fit(model, np.ones((8, 2)), np.ones((8, 1)), verbose=0)
socket.create_connection(("10.9.0.2", 8000), 10).close()
os.write(1, f"user {os.getuid()} has trained, and reached the other host. ".encode())
"""

# It knocks from before the job starts until it has ended. Port 8000 shows that a knock can arrive.
NEIGHBOUR = f"""
import os, socket, time
reached = set()
with socket.create_server(("", 8000)):
    while not os.path.exists("ended"):
        for port in [8000, *{PORTS}]:
            with socket.socket() as knock:
                knock.settimeout(0.02)
                if port not in reached and knock.connect_ex(("10.9.0.1", port)) == 0:
                    reached.add(port)
        time.sleep(0.005)
print("the neighbour reached", sorted(reached))
"""

LISTENER = "import socket, time; server = socket.create_server(('', 8000)); time.sleep(300)"


@pytest.mark.parametrize(
    ("roles", "host", "user", "reached"),
    [
        (["worker", "worker"], "localhost", 65534, []),
        pytest.param(["chief", "worker", "ps"], "127.0.0.1", 0, [], marks=pytest.mark.exhaustive),
        pytest.param(["worker", "worker"], "10.9.0.1", 0, PORTS[:2], marks=pytest.mark.exhaustive),
    ],
)
def test_only_a_job_with_other_addresses_can_be_reached(tmp_path, roles, host, user, reached):
    cluster, script = {}, ""
    for role, port in zip(roles, PORTS, strict=False):
        cluster.setdefault(role, []).append(f"{host}:{port}")
    for name, text in {"job": JOB, "neighbour": NEIGHBOUR, "listener": LISTENER}.items():
        (tmp_path / f"{name}.py").write_text(text)
    for role, listed in cluster.items():
        for index in range(len(listed)):
            config = json.dumps({"cluster": cluster, "task": {"type": role, "index": index}})
            command = f"{ORDINARY_USER if user else ''} {sys.executable} -B job.py"
            script += f"TF_CONFIG='{config}' ./on host0 {command} & tasks=\"$tasks $!\"\n"
    output = on_hosts(
        tmp_path,
        2,
        f"""
        ./on host0 {sys.executable} listener.py &
        ./on host1 {sys.executable} neighbour.py & neighbour=$!
        {script}
        for task in $tasks; do wait $task; done
        touch ended; wait $neighbour
        """,
        "setpriv",
    )
    assert f"user {user} has trained, and reached the other host" in output
    assert f"the neighbour reached {[8000, *reached]}" in output
