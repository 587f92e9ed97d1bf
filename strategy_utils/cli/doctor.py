"""Implements `strategy-utils doctor`."""

import argparse
import json
import os

from absl import flags

from strategy_utils.cli.arguments import parse_flags
from strategy_utils.flags import define_flags, get_strategy_from_flags


def main(argv: list[str]) -> int:
    if "--selftest" in argv:
        return _selftest([argument for argument in argv if argument != "--selftest"])
    parser = argparse.ArgumentParser(
        prog="strategy-utils doctor",
        description="Says what TensorFlow can use here, and if not, why not.",
        epilog="Exits with 1 when it finds a problem. A machine with no GPU is healthy.",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--selftest",
        action="store_true",
        help="instead, train small models under the strategy flags, and compare with one device",
    )
    parser.add_argument("--worker_hosts", help="a cluster to check: host:port,host:port,...")
    parser.add_argument("--task_index", type=int, help="this task's place in --worker_hosts")
    parser.add_argument(
        "--timeout",
        type=float,
        default=120,
        metavar="SECONDS",
        help="how long TensorFlow may take before it counts as hung (default: %(default)s)",
    )
    args = parser.parse_args(argv)
    if not 0 < args.timeout <= 86_400:
        parser.error("--timeout must be more than 0 and at most 86400")

    from strategy_utils.doctor.render import render
    from strategy_utils.doctor.report import examine

    report = examine(args.worker_hosts, args.task_index, args.timeout)
    if args.json:
        print(json.dumps(report.as_json(), indent=2))
    else:
        render(report)
    return 0 if report.healthy else 1


def _selftest(argv: list[str]) -> int:
    values = flags.FlagValues()
    define_flags(values)
    flags.DEFINE_float("timeout", 600, "Seconds after which the test fails.", 1, flag_values=values)
    description = "Trains small models on your devices, and compares them with one device."
    parse_flags(values, argv, "doctor --selftest", description)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    strategy = get_strategy_from_flags(values)

    from strategy_utils.selftest import run

    return 0 if run(strategy, values.timeout) else 1
