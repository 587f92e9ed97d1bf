"""Implements `strategy-utils train`."""

from absl import flags

from strategy_utils.cli.arguments import parse_flags
from strategy_utils.flags import define_flags, get_strategy_from_flags
from strategy_utils.ranking.train_flags import define_settings, given_in, settings_from

_DESCRIPTION = "Trains, evaluates and exports a ranker. Without input flags it uses synthetic data."


def main(argv: list[str]) -> int:
    values = flags.FlagValues()
    define_settings(values)
    define_flags(values)
    parse_flags(values, argv, "train", _DESCRIPTION)
    settings = settings_from(values)
    strategy = get_strategy_from_flags(values)

    from strategy_utils.ranking.commands.pipeline import train

    train(settings, strategy, given=given_in(values))
    return 0
