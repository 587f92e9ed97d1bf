"""Tasks that know only where task 0 is, as threads on loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor

import portpicker
import pytest

from strategy_utils import ClusterError
from strategy_utils.cluster import peers, rendezvous
from strategy_utils.cluster.spec import Cluster, MeetingPoint
from tests.harness import until


@pytest.fixture
def point():
    return MeetingPoint(("127.0.0.1",), portpicker.pick_unused_port())


def meet(point, index, size=3, timeout=30):
    return rendezvous.with_addresses(Cluster.to_meet(size, index, "test", False, point), timeout)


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
    cluster = Cluster.to_meet(2, 1, "test", False, point)
    with rendezvous._own_port(cluster, point) as taken, ThreadPoolExecutor(2) as pool:
        views = list(pool.map(lambda index: meet(point, index, size=2), (0, 1)))
        assert taken.getsockname()[1] not in [task.port for task in views[0].tasks]


def test_strangers_and_a_task_that_has_left_are_not_counted(point):
    left = b'{"index": 2, "size": 3, "host": "127.0.0.1", "port": 1}\n'
    with ThreadPoolExecutor(3) as pool:
        chief = pool.submit(meet, point, 0)
        for line in (b"GET / HTTP/1.0\r\n\r\n", b"[]\n", b"\xff\n", left):
            with connected(point) as connection:
                connection.sendall(line)
        with pytest.raises(ClusterError, match="its job has 3 tasks, not 2"):
            meet(point, 1, size=2, timeout=0.5)
        others = list(pool.map(lambda index: meet(point, index), (1, 2)))
    assert chief.result().tasks == others[0].tasks == others[1].tasks
    assert chief.result().tasks[2].port != 1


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
