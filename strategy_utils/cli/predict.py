"""Implements `strategy-utils predict`."""

from absl import flags

from strategy_utils import ranking
from strategy_utils.cli.arguments import parse_flags
from strategy_utils.errors import UsageError


def main(argv: list[str]) -> int:
    values = flags.FlagValues()
    required = {
        "model_dir": "The --model_dir of a finished `train`, or one of its exports.",
        "input_pattern": "Globs, separated by commas, in any format that `train` reads.",
        "output": "The file to write.",
    }
    for name, text in required.items():
        flags.DEFINE_string(name, None, f"{text} Required.", values)
    text = "One score a line in input order, or a TREC run."
    flags.DEFINE_enum("output_format", "scores", ["scores", "trec"], text, values)
    parse_flags(values, argv, "predict", "Scores files with a trained ranker.")
    if missing := [f"--{name}" for name in required if not values[name].value]:
        raise UsageError(f"Missing {' and '.join(missing)}. See: strategy-utils predict --help")

    ranking.predict(**values.flag_values_dict())
    return 0
