"""Tasks that know only where task 0 is, as threads on loopback."""

import contextlib
import dataclasses
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import portpicker
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strategy_utils import ClusterError
from strategy_utils.cluster import discovery, peers, rendezvous
from strategy_utils.cluster.spec import Cluster, MeetingPoint
from tests.harness import until


@pytest.fixture
def point():
    return MeetingPoint(("127.0.0.1",), portpicker.pick_unused_port())


def meet(point, index, size=3, timeout=30):
    return rendezvous.with_addresses(
        Cluster.for_rendezvous(size, index, "test", False, point), timeout
    )


def connected(point):
    """A connection to task 0, once it listens."""
    found = []

    def connect():
        connection = socket.socket()
        if connection.connect_ex(("127.0.0.1", point.port)):
            return connection.close()
        found.append(connection)
        return True

    until(connect, 10)
    return found[0]


def greeting(**changes):
    fields = {"job": rendezvous._hash(""), "size": 3, "rank": 2, "host": "127.0.0.1", "port": 29999}
    return json.dumps(fields | changes).encode() + b"\n"


def test_tasks_that_start_in_any_order_get_one_cluster_and_keep_it(point):
    with ThreadPoolExecutor(3) as pool:
        views = list(pool.map(lambda index: meet(point, index), (2, 1, 0)))
    assert len({view.tasks for view in views}) == 1
    assert [view.me.index for view in views] == [2, 1, 0]
    assert len(views[0].neighbours) == 3
    for task in views[0].tasks:
        peers.listen(task).close()
    assert meet(point, 1, timeout=0.1) == views[1]


def test_a_port_that_is_taken_is_passed_over(point):
    cluster = Cluster.for_rendezvous(2, 1, "test", False, point)
    with rendezvous._own_port(cluster, point) as taken, ThreadPoolExecutor(2) as pool:
        views = list(pool.map(lambda index: meet(point, index, size=2), (0, 1)))
        assert taken.getsockname()[1] not in [task.port for task in views[0].tasks]


def test_strangers_and_a_task_that_has_left_are_not_counted(point):
    left, junk = greeting(), [b"GET / HTTP/1.0\r\n\r\n", b"[]\n", b"\xff\n", b"[" * 5000 + b"\n"]
    with ThreadPoolExecutor(3) as pool:
        chief = pool.submit(meet, point, 0)
        for line in (*junk, greeting(port=float("inf")), left):
            with connected(point) as connection:
                connection.sendall(line)
        with pytest.raises(ClusterError, match="its job has 3 tasks, not 2"):
            meet(point, 1, size=2, timeout=0.5)
        others = list(pool.map(lambda index: meet(point, index), (1, 2)))
    assert chief.result().tasks == others[0].tasks == others[1].tasks
    assert chief.result().tasks[2].port != 29999


def test_idle_clients_neither_hold_the_tasks_up_nor_use_up_descriptors(point):
    with ThreadPoolExecutor(2) as pool, contextlib.ExitStack() as stack:
        before, chief = psutil.Process().num_fds(), pool.submit(meet, point, 0, size=2)
        for number in range(400):
            stack.enter_context(connected(point)).sendall(b"." * (number % 2))
        until(lambda: psutil.Process().num_fds() - before < 400 + 140, 10)
        assert meet(point, 1, size=2, timeout=10).tasks == chief.result(10).tasks


def test_a_client_that_drips_does_not_put_off_the_timeout(point):
    with ThreadPoolExecutor(1) as pool:
        chief = pool.submit(meet, point, 0, timeout=0.5)
        with connected(point) as client, contextlib.suppress(ConnectionError):
            until(lambda: client.sendall(b".") or chief.done(), 10)
    with pytest.raises(ClusterError, match="did not come"):
        chief.result()


def test_another_jobs_task_and_a_second_with_one_rank_are_refused(point):
    with ThreadPoolExecutor(2) as pool:
        chief = pool.submit(meet, point, 0)
        with connected(point) as first:
            first.sendall(greeting())
            with pytest.raises(ClusterError, match="belongs to another job"):
                meet(dataclasses.replace(point, job="other"), 1, timeout=0.3)
            with pytest.raises(ClusterError, match="another task has come as worker 2"):
                meet(point, 2, timeout=0.3)
            assert meet(point, 1).tasks[2].port == chief.result(10).tasks[2].port == 29999


@pytest.mark.parametrize(
    "answer", [b"[" * 5000, b'{"addresses": 5}', b'{"addresses": ["a:1", "b:2", "c:3"]}', b"{}"]
)
def test_a_task_takes_no_addresses_from_another_program(point, answer):
    with socket.create_server(("127.0.0.1", point.port)) as server, ThreadPoolExecutor(1) as pool:
        task = pool.submit(meet, point, 1, timeout=0)
        server.settimeout(10)
        with server.accept()[0] as connection:
            connection.sendall(answer + b"\n")
            with pytest.raises(ClusterError, match="another program answers"):
                task.result(10)


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.ip_addresses().map(str),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
)
CHANGED = st.dictionaries(st.sampled_from([*rendezvous._Greeting._fields, "x"]), JSON, max_size=2)
SPLICED = st.tuples(st.integers(0, 150), st.binary(max_size=4)).map(
    lambda cut: greeting()[: cut[0]] + cut[1] + greeting()[cut[0] + 1 :]
)


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.binary() | SPLICED | CHANGED.map(lambda changes: greeting(**changes)))
def test_any_line_is_a_usable_greeting_or_a_value_error(line):
    try:
        said = rendezvous._parse_greeting(line)
    except ValueError:
        return
    host = f"[{said.host}]" if ":" in said.host else said.host
    task = Cluster.from_dict({"worker": [f"{host}:{said.port}"]}, "worker", 0, "test").me
    assert (task.host, task.port) == (said.host, said.port)
    assert said.rank in range(1, said.size)


def test_a_job_is_known_by_its_launchers_id_and_is_local_only_if_that_is_certain():
    def point_of(**more):
        environ = {"MASTER_ADDR": "head", "MASTER_PORT": "1", "WORLD_SIZE": "2", "RANK": "0"}
        return discovery.find_cluster(environ=environ | more).meeting_point

    ids = [{}, {"TORCHELASTIC_RUN_ID": "a"}, {"STRATEGY_UTILS_JOB_ID": "a"}, {"MASTER_PORT": "2"}]
    assert len({point_of(**more).job for more in ids}) == 4
    assert point_of(RANK="1").job == point_of().job
    assert point_of(MASTER_ADDR="127.0.0.1").is_local
    assert point_of(MASTER_ADDR="localhost", LOCAL_WORLD_SIZE="2").is_local
    assert not point_of(MASTER_ADDR="localhost").is_local
    assert not point_of(MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE="1").is_local


def test_each_side_says_who_is_missing(point):
    with pytest.raises(ClusterError, match=r"worker 0 \(127.0.0.1, port \d+\) .* refused"):
        meet(point, 1, timeout=0.1)
    with ThreadPoolExecutor(1) as pool:
        chief = pool.submit(meet, point, 0, timeout=1.5)
        with pytest.raises(ClusterError, match="worker 0"):
            meet(point, 1, timeout=2)
    with pytest.raises(ClusterError, match=r"^worker 2 did not come"):
        chief.result()


def test_a_task_beside_the_chief_gets_an_address_that_other_machines_can_use():
    class Reached:
        def __init__(self, at):
            self.getsockname = lambda: (at, 0)

    beside = rendezvous._Arrival(Reached("::ffff:127.0.1.1"), "127.0.0.1", 2)
    away = rendezvous._Arrival(Reached("::ffff:10.0.0.1"), "10.0.0.2", 3)
    assert rendezvous._addresses(1, [beside, away]) == ["10.0.0.1:1", "10.0.0.1:2", "10.0.0.2:3"]
    away = rendezvous._Arrival(Reached("fd00::1"), "fd00::2", 3)
    assert rendezvous._addresses(1, [away]) == ["[fd00::1]:1", "[fd00::2]:3"]
