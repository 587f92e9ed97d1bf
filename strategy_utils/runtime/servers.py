"""Runs the servers of a parameter-server job, and has the chief end them.

Each server waits on a queue in its own TensorFlow server, where the chief puts its exit code.
In another, a ps task gives notice that it has got SIGTERM.
"""

import atexit
import contextlib
import os
import signal
import socket
import sys
import threading
import time
from typing import NoReturn

import psutil
import tensorflow as tf

from strategy_utils._compat import tensorflow as tf_compat
from strategy_utils._patches import eager_context
from strategy_utils.cluster import loopback, peers
from strategy_utils.cluster.heartbeat import Heartbeat, lost_message
from strategy_utils.cluster.spec import Cluster, Task
from strategy_utils.errors import Preempted
from strategy_utils.logs import log
from strategy_utils.runtime.exiting import exit_now
from strategy_utils.runtime.jobs import Job

# Servers outlive SIGTERM: a scheduler signals all tasks at once, and the chief needs them to save.
_LINGER_SECONDS = {"worker": 10, "ps": 25}
_notice = threading.Event()
_exit_code = 0  # What the chief tells its servers, unless it ends with an exception.


def _mailbox(
    task: Task, target: str, seconds: float, name: str = "exit"
) -> tuple[tf.compat.v1.Session, tf.queue.FIFOQueue]:
    device = f"/job:{task.role}/task:{task.index}"
    config = tf.compat.v1.ConfigProto(
        device_filters=[device], operation_timeout_in_ms=int(seconds * 1000)
    )
    with tf.device(device):
        queue = tf.queue.FIFOQueue(8, tf.int32, shapes=[()], shared_name=f"strategy_utils_{name}")
    return tf.compat.v1.Session(target, config=config), queue


def serve(cluster: Cluster, startup_timeout: float) -> NoReturn:
    """Serves as a worker or ps task until the chief is done or gone, then exits."""
    task = cluster.me
    peers.listen(task, cluster.is_local).close()
    with loopback.confining_server(cluster):
        server = tf.distribute.Server(
            tf.train.ClusterSpec(cluster.as_dict()),
            job_name=task.role,
            task_index=task.index,
            config=tf_compat.session_config(),  # Or it would take every GPU and every core.
        )
    peers.outlast_partitions(task)
    # Not the other workers: one that returns must not wait for one that has not.
    peers.wait_for([cluster.chief], startup_timeout)
    codes: list[int] = []
    terminated: list[float] = []

    def receive() -> None:
        while not codes:
            with tf.Graph().as_default(), contextlib.suppress(tf.errors.OpError):
                session, queue = _mailbox(task, server.target, 0)
                codes.append(int(session.run(queue.dequeue())))
            time.sleep(0.1)

    threading.Thread(target=receive, daemon=True).start()
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, lambda *_: terminated.append(time.monotonic()))
    heartbeat = Heartbeat([cluster.chief], lambda lost: None)
    has_given_notice = False
    while not codes:
        if terminated and task.role == "ps" and not has_given_notice:
            log.warning(
                "%s got SIGTERM. It serves for up to %d s more, so that the chief can save.",
                task.name,
                _LINGER_SECONDS["ps"],
            )
            has_given_notice = True
            _deliver(task, 1, "notice", server.target)
        if heartbeat.lost:
            log.error("%s", lost_message(heartbeat.lost, "the job"))
            exit_now(1)
        if terminated and time.monotonic() - terminated[0] > _LINGER_SECONDS[task.role]:
            exit_now(Preempted.exit_code)
        time.sleep(0.1)
    # The chief logs errors for every server that leaves before it has.
    deadline = time.monotonic() + 10
    while peers.probe(cluster.chief) is None and time.monotonic() < deadline:
        time.sleep(0.1)
    if codes[0]:
        log.info("%s stops: the chief ended with exit code %d.", task.name, codes[0])
    exit_now(codes[0])


def coordinate(job: Job) -> None:
    """Makes the chief outlive lost workers, and dismiss the servers when it exits."""
    assert job.context.cluster
    cluster = job.context.cluster
    workers = cluster.with_role("worker")
    away: dict[Task, float] = {}

    def vital(lost: dict[Task, str]) -> dict[Task, str]:
        now = time.monotonic()
        for task in workers:
            if task in lost:
                _disconnect(task)
            if task in lost and task not in away:
                away[task] = now
                log.warning("Lost %s: %s. The job goes on without it.", task, lost[task])
            elif task not in lost and task in away:
                del away[task]
                log.info("%s is back.", task)
        deserted = (
            len(away) == len(workers) and now - max(away.values()) > job.context.startup_timeout
        )
        return {task: cause for task, cause in lost.items() if task.role == "ps" or deserted}

    eager_context.never_free_functions()
    job.health.start(vital).allow_restart(workers)
    atexit.register(_dismiss, job, os.getpid())


def watch_for_notice(job: Job) -> None:
    """Starts a thread on the chief that asks each second whether a ps task has got SIGTERM."""
    assert job.context.cluster
    servers, done = job.context.cluster.with_role("ps"), threading.Event()

    def watch() -> None:
        asks = {}
        for task in servers:
            with tf.Graph().as_default():
                session, queue = _mailbox(task, f"grpc://{task.address}", 2, "notice")
                asks[task] = session, queue.size()
        while not done.wait(1):
            for task, (session, size) in asks.items():
                with contextlib.suppress(tf.errors.OpError):  # The heartbeat reports a lost one.
                    if not done.is_set() and task not in job.health.lost and session.run(size):
                        log.warning("%s got SIGTERM, so training stops and saves.", task)
                        _notice.set()
                        done.set()

    def stop() -> None:
        done.set()
        thread.join(5)

    thread = threading.Thread(target=watch, name="strategy_utils notices", daemon=True)
    thread.start()
    atexit.register(stop)


def has_notice() -> bool:
    """Tells the chief whether a ps task, and the variables in it, will soon be gone."""
    return _notice.is_set()


def dismiss_with(code: int) -> None:
    """Sets the exit code that the chief will send to its servers."""
    global _exit_code
    _exit_code = code


def _disconnect(task: Task) -> None:
    """Closes our connections to a frozen worker, so that TensorFlow gives its work to another."""
    with contextlib.suppress(OSError, psutil.Error):
        addresses = {info[4][0] for info in socket.getaddrinfo(task.host, task.port)}
        for connection in psutil.Process().net_connections("tcp"):
            peer = connection.raddr
            if peer and peer.port == task.port and peer.ip.removeprefix("::ffff:") in addresses:
                with (
                    contextlib.suppress(OSError),
                    socket.fromfd(connection.fd, connection.family, connection.type) as duplicate,
                ):
                    duplicate.shutdown(socket.SHUT_RDWR)


def _dismiss(job: Job, pid: int) -> None:
    if os.getpid() != pid:
        return
    assert job.context.cluster
    error = getattr(sys, "last_value", None)
    code = getattr(error, "exit_code", 1) if error else _exit_code
    lost = job.health.lost
    for task in [task for task in job.context.cluster.peers if task not in lost]:
        for _ in range(3):
            if peers.probe(task, timeout=5) or _deliver(task, code):
                break


def _deliver(task: Task, code: int, name: str = "exit", target: str | None = None) -> bool:
    with tf.Graph().as_default(), contextlib.suppress(tf.errors.OpError):
        session, queue = _mailbox(task, target or f"grpc://{task.address}", 10, name)
        with session:
            session.run(queue.enqueue(code))
        return True
    return False
