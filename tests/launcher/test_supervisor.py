"""`launch`, with commands that need no TensorFlow."""

import json
import signal
import subprocess
import sys

import pytest

from tests.harness import CLI, Process, run

PRELUDE = """
import json, os, signal, subprocess, sys, time
config = json.loads(os.environ["TF_CONFIG"])
role, index = config["task"]["type"], config["task"]["index"]
"""
WITH_DESCENDANTS = """
subprocess.Popen(["sleep", "600"])
subprocess.Popen(["sleep", "600"], start_new_session=True)
print("ready")
"""


def launch(code, *flags, wrapper=()):
    return [*CLI, "launch", *flags, "--", *wrapper, sys.executable, "-c", PRELUDE + code]


def test_tasks_get_one_cluster_on_loopback_and_labelled_output(tmp_path):
    command = launch(
        "print(json.dumps(config['cluster']))",
        "--workers=2",
        "--ps=1",
        f"--task_log_dir={tmp_path}",
    )
    lines = dict(line.split("] ", 1) for line in run(command).splitlines())
    assert sorted(lines) == ["[chief 0", "[ps 0", "[worker 0", "[worker 1"]
    (cluster,) = set(lines.values())
    listed = [address for job in json.loads(cluster).values() for address in job]
    assert len(set(listed)) == 4
    assert all(address.startswith("127.0.0.1:") for address in listed)
    assert (tmp_path / "worker_1.log").read_text() == cluster + "\n"


@pytest.mark.parametrize(("given", "seed"), [("", "0"), ("random", "0"), ("7", "7")])
def test_tasks_get_one_hash_seed(given, seed):
    command = launch("print(os.environ['PYTHONHASHSEED'], hash('word'))", "--workers=2")
    lines = run(command, env={"PYTHONHASHSEED": given}).splitlines()
    first, second = (line.split("] ", 1)[1].split() for line in lines)
    assert first == second
    assert first[0] == seed


def test_the_first_failure_is_shown_first_and_last():
    code = WITH_DESCENDANTS + "time.sleep(600) if index == 0 else sys.exit('the root cause')"
    output = run(launch(code, "--workers=2"), 1)
    assert output.count("worker 1 exited with code 1") == 2
    assert output.splitlines()[-1] == "[launch]   | the root cause"


def test_much_late_output_does_not_hide_the_error():
    code = "print('the root cause', file=sys.stderr); print('progress\\n' * 5000); sys.exit(1)"
    report = run(launch(code, "--workers=1"), 1).split("First failure")[1]
    assert "| progress" in report
    assert report.splitlines()[-1] == "[launch]   | the root cause"


@pytest.mark.parametrize(("code", "starts", "result"), [(1, 3, 1), (143, 3, 143), (2, 1, 2)])
def test_restarts_are_bounded_and_bad_usage_has_none(code, starts, result):
    output = run(
        launch(f"print('up'); sys.exit({code})", "--workers=1", "--max_restarts=2"), result
    )
    assert output.count("[worker 0] up") == starts


def test_a_restart_that_succeeds_exits_0(tmp_path):
    code = f"p = '{tmp_path}/seen'; first = not os.path.exists(p); open(p, 'w'); sys.exit(first)"
    assert "Restarting the job (1 of 3)" in run(launch(code, "--workers=1", "--max_restarts=3"))


@pytest.mark.parametrize("wrapper", [[], ["sh", "-c", '"$@"; echo finished', "wrapper"]])
def test_sigterm_is_passed_on_with_time_to_save(wrapper):
    code = "signal.signal(15, lambda *_: (time.sleep(1), print('saved'), sys.exit(143)))\n"
    code += "print('ready'); time.sleep(600)"
    with Process(launch(code, "--workers=2", "--max_restarts=5", wrapper=wrapper)) as job:
        job.wait_for("ready", count=2)
        job.popen.terminate()
        assert job.wait(30) == 143
        assert job.output.count("saved") == 2


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_no_descendant_outlives_the_launcher(number):
    stubborn = "for n in (1, 2, 15): signal.signal(n, signal.SIG_IGN)\n"
    command = launch(
        stubborn + WITH_DESCENDANTS + "time.sleep(600)", "--workers=2", "--grace_period=1"
    )
    with Process(command) as job:
        job.wait_for("ready", count=2)
        job.popen.send_signal(number)
        assert job.wait(30) == (-number if number == signal.SIGKILL else 1)
        job.assert_nothing_left()


def test_a_job_under_nohup_outlives_its_terminal():
    with Process(["nohup", *launch("print('ready'); time.sleep(1)", "--workers=1")]) as job:
        job.wait_for("ready")
        job.popen.send_signal(signal.SIGHUP)
        assert job.wait(30) == 0, job.output


def test_a_parameter_server_job_goes_on_without_a_killed_worker():
    code = "os.kill(os.getpid(), 9) if (role, index) == ('worker', 1) else time.sleep(2)"
    assert "The job goes on without it" in run(launch(code, "--workers=2", "--ps=1"))


def test_bad_commands_exit_2():
    assert "Cannot run 'no-such-program'" in run(
        [*CLI, "launch", "--workers=1", "--", "no-such-program"], 2
    )
    assert "must be 1 or more" in run([*CLI, "launch", "--workers=0", "--", "true"], 2)
    assert "after --" in run([*CLI, "launch", "--workers=1", "python", "train.py"], 2)


def test_a_log_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "worker_1.log").mkdir()
    output = run(launch("time.sleep(600)", "--workers=2", f"--task_log_dir={tmp_path}"), 2)
    assert "worker_1.log cannot be written" in output


def test_a_private_network_that_cannot_be_had_starts_nothing():
    output = run(launch("print('up')", "--workers=1", "--private_network"), 2, env={"PATH": ""})
    assert "--private_network needs" in output
    assert "[worker 0]" not in output


def test_a_private_network_has_only_a_working_loopback():
    if subprocess.run(["sh", "-c", "unshare -rn true"], timeout=30, check=False).returncode:
        pytest.skip("network namespaces are not allowed here")
    code = """
import socket
server = socket.create_server(("127.0.0.1", 0))
socket.create_connection(server.getsockname(), 5)
print(os.readlink("/proc/self/ns/net"))
"""
    private, shared = (
        run(launch(code, "--workers=1", *flag)) for flag in (["--private_network"], [])
    )
    assert private.startswith("[worker 0] net:")
    assert private != shared


WINDOWS = """
import os, signal, sys
import psutil  # It looks for the real system's parts.
sys.modules["fcntl"] = sys.modules["resource"] = None
del os.killpg, os.getpgid, os.geteuid, os.setsid, os.fork, signal.SIGHUP, signal.SIGKILL
import strategy_utils.cli
"""


@pytest.mark.parametrize(
    ("call", "code"),
    [
        ("cli.main(['launch', '--workers=1', '--private_network', '--', 'true'])", 2),
        ("cli.main(['bench', '--', 'true'])", 2),
        ("launch(print)", 1),
    ],
)
def test_without_posix_the_package_imports_and_launching_is_refused(call, code):
    output = run([sys.executable, "-c", f"{WINDOWS}sys.exit(strategy_utils.{call})"], code)
    assert "cannot run on native Windows" in output.splitlines()[-1]
    assert "WSL2" in output


def test_a_missing_program_is_refused_in_a_private_network_too():
    if subprocess.run(["sh", "-c", "unshare -rn true"], timeout=30, check=False).returncode:
        pytest.skip("network namespaces are not allowed here")
    command = [*CLI, "launch", "--workers=1", "--private_network", "--", "no-such-program"]
    assert "Cannot run 'no-such-program'" in run(command, 2)
