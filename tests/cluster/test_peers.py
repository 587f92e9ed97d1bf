"""Probing and watching peers, with stand-ins on loopback."""

import socket

import portpicker
import pytest

from strategy_utils import ClusterError
from strategy_utils.cluster import peers
from strategy_utils.cluster.heartbeat import Heartbeat
from strategy_utils.cluster.spec import Task
from tests.harness import until


@pytest.fixture
def task():
    return Task("worker", 1, f"127.0.0.1:{portpicker.pick_unused_port()}")


def test_each_cause(task, monkeypatch):
    assert peers.probe(task) == "connection refused"
    with peers.listen(task):
        assert peers.probe(task, timeout=0.2) == "no answer"
    with peers.placeholder(task):
        assert peers.probe(task) == peers.STARTING
        peers.wait_for([task], timeout=5)

    def no_such_name(*args, **kwargs):
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", no_such_name)
    with pytest.raises(ClusterError, match=r"worker 1 .* name does not resolve"):
        peers.wait_for([task], timeout=0.1)


def test_a_servers_connections_wait_for_a_silent_peer(task):
    option = socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT
    with peers.listen(task) as server:
        server.setsockopt(*option, 20_000)  # As gRPC does.
        with socket.create_connection((task.host, task.port)), server.accept()[0] as earlier:
            assert earlier.getsockopt(*option) == 20_000
            peers.outlast_partitions(task)
            with socket.create_connection((task.host, task.port)), server.accept()[0] as later:
                assert earlier.getsockopt(*option) == later.getsockopt(*option) == 0


def test_a_port_that_is_taken(task):
    with peers.listen(task), pytest.raises(ClusterError, match=r"already in use. Stop the program"):
        peers.listen(task)


def test_a_peer_is_lost_only_after_it_keeps_refusing(task, monkeypatch):
    answers, rounds = [None, peers.REFUSED, None, peers.SILENT, peers.SILENT, None], []
    real = peers.probe_all

    def scripted(tasks):
        if task not in tasks:
            return real(tasks)
        return {task: answers.pop(0) if answers else peers.REFUSED}

    monkeypatch.setattr(peers, "probe_all", scripted)
    monkeypatch.setattr("strategy_utils.cluster.heartbeat._INTERVAL", 0.01)
    monkeypatch.setattr("strategy_utils.cluster.heartbeat._REFUSED_SECONDS", 1.0)
    watch = Heartbeat([task], rounds.append)
    until(lambda: watch.lost, 30)
    watch.stop()
    assert not any(rounds[:7])
    assert "exited or was killed" in watch.lost[task]


def test_refusals_while_a_peer_started_are_not_held_against_it(task, monkeypatch):
    rounds = []

    def scripted(tasks):
        if len(rounds) == 30:  # It begins to serve just after refusing this probe.
            watch.mark_all_serving()
        return {task: peers.REFUSED if len(rounds) <= 30 else None}

    monkeypatch.setattr(peers, "probe_all", scripted)
    monkeypatch.setattr("strategy_utils.cluster.heartbeat._INTERVAL", 0.01)
    monkeypatch.setattr("strategy_utils.cluster.heartbeat._REFUSED_SECONDS", 0.1)
    watch = Heartbeat([task], rounds.append)
    until(lambda: len(rounds) > 35, 30)
    watch.stop()
    assert not any(rounds)


@pytest.mark.parametrize(
    ("meanwhile", "may_return", "cause"),
    [
        ([peers.STARTING], False, "it has restarted"),
        ([peers.REFUSED] * 30, False, "exited or was killed"),
        ([peers.REFUSED] * 30, True, None),
        ([peers.SILENT] * 30, False, None),
    ],
)
def test_a_peer_that_has_restarted_stays_lost_and_one_that_paused_does_not(
    task, monkeypatch, meanwhile, may_return, cause
):
    answers, rounds = [None] * 5 + meanwhile, []

    def scripted(tasks):
        return dict.fromkeys(tasks, answers.pop(0) if answers and task in tasks else None)

    monkeypatch.setattr(peers, "probe_all", scripted)
    monkeypatch.setattr("strategy_utils.cluster.heartbeat._INTERVAL", 0.01)
    monkeypatch.setattr("strategy_utils.cluster.heartbeat._REFUSED_SECONDS", 0.1)
    watch = Heartbeat([task], rounds.append)
    watch.allow_restart([task] if may_return else [])
    until(lambda: len(rounds) > 40, 30)
    watch.stop()
    assert cause in watch.lost[task] if cause else not watch.lost
