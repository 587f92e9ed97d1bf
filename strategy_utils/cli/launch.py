"""Implements `strategy-utils launch`."""

import argparse

from strategy_utils.cli.arguments import at_least, split_command
from strategy_utils.launcher.supervisor import MAX_LOCAL_TASKS, Launcher


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="strategy-utils launch",
        usage="%(prog)s --workers N [flags] -- CMD...",
        description="Runs CMD as every task of a cluster on this machine's loopback interface.",
    )
    add = parser.add_argument
    add("--workers", type=at_least(1), required=True, help="number of worker tasks")
    add("--ps", type=at_least(0), default=0, help="number of parameter servers; adds a chief")
    add("--evaluator", action="store_true", help="add an evaluator task")
    add("--max_restarts", type=at_least(0), default=0, help="restarts of a job that fails")
    add("--task_log_dir", help="keep a log for each task in this folder")
    add("--grace_period", type=at_least(0), default=30, help="seconds to save after SIGTERM (30)")
    add(
        "--private_network",
        action="store_true",
        help="run in a network of its own, which no other process can reach (Linux)",
    )
    options, command = split_command(argv)
    if not command:
        parser.parse_known_args(options)  # For --help.
        parser.error("give the command after --, as in: --workers 2 -- python train.py")
    args = parser.parse_args(options)
    if args.workers + args.ps > MAX_LOCAL_TASKS:
        parser.error(f"at most {MAX_LOCAL_TASKS} tasks can run on one machine")
    return Launcher(
        command,
        workers=args.workers,
        ps=args.ps,
        evaluator=args.evaluator,
        max_restarts=args.max_restarts,
        log_dir=args.task_log_dir,
        grace_seconds=args.grace_period,
        private_network=args.private_network,
    ).run()
