"""Implements `strategy-utils evaluate`."""

import json
from collections.abc import Iterator

from absl import flags

from strategy_utils import ranking
from strategy_utils.cli.arguments import parse_flags
from strategy_utils.errors import UsageError
from strategy_utils.ranking.schema import Json
from strategy_utils.ranking.settings import METRICS

_REQUIRED = {
    "model_dir": "The --model_dir of a finished `train`, or several separated by commas.",
    "input_pattern": "Judged data: globs, separated by commas, in any format that `train` reads.",
}
_OPTIONAL = {
    "scores": "Compare with another system's scores: a file with one a line, in input order.",
    "baseline_feature": "Compare with ranking by this one feature, highest first.",
    "per_query": "A CSV file to write, with each query's metrics.",
    "query_column": "If the table names it otherwise than the training data did.",
    "label_column": "If the table names it otherwise than the training data did.",
    "weight_column": "Weighs each document's gain, as an inverse propensity does.",
    "query_scope": "A query's id holds in all files, or in its file. Unset: as in training.",
}


def main(argv: list[str]) -> int:
    """Prints the metrics of each system, and the differences between them."""
    values = flags.FlagValues()
    for name, text in _REQUIRED.items():
        flags.DEFINE_string(name, None, f"{text} Required.", values)
    for name, text in _OPTIONAL.items():
        flags.DEFINE_string(name, None, text, values)
    flags.DEFINE_bool("importance", False, "Rank columns by what shuffling each costs.", values)
    flags.DEFINE_bool("json", False, "Print JSON.", values)
    parse_flags(values, argv, "evaluate", "Judges rankers, and compares them query by query.")
    if missing := [f"--{name}" for name in _REQUIRED if not values[name].value]:
        raise UsageError(f"Missing {' and '.join(missing)}. See: strategy-utils evaluate --help")
    arguments: Json = {name: values[name].value or None for name in _REQUIRED | _OPTIONAL}
    report = ranking.evaluate(**arguments, importance=values.importance)
    print(json.dumps(report, indent=2) if values.json else "\n".join(_lines(report)))
    return 0


def _lines(report: Json) -> Iterator[str]:
    yield (
        f"{report['queries']} queries, {report['queries_without_relevant']} of them with nothing "
        f"relevant; {report['documents']} documents. In brackets: {report['confidence']:.0%} "
        "confidence intervals."
    )
    metrics = [metric for metric in METRICS if metric in report]
    for system in report["systems"]:
        yield f"\n{system['name']}"
        yield from (f"  {metric:<8} {_estimate(system[metric], '')}" for metric in metrics)
    for pair in report["differences"]:
        yield f"\n{pair['name']} minus {pair['against']}"
        for metric in metrics:
            tally = "won {won}, lost {lost}, tied {tied}".format(**pair[metric])
            yield f"  {metric:<8} {_estimate(pair[metric], '+')}  {tally}"
    if rows := report.get("importance"):
        yield f"\nThe ndcg_10 that {report['systems'][0]['name']} loses when a column is shuffled"
        width = max(len(row["column"]) for row in rows)
        yield from (f"  {row['column']:<{width}}  {_estimate(row, '+')}" for row in rows)


def _estimate(value: Json, sign: str) -> str:
    if value["low"] is None:
        return f"{value['mean']:{sign}.4f}"
    mean, low, high = (f"{value[key]:{sign}.4f}" for key in ("mean", "low", "high"))
    return f"{mean} [{low}, {high}]"
