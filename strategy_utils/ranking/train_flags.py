"""Defines `Settings` as absl flags, for both the command and the function `train`."""

import dataclasses
import typing
from typing import Any

from absl import flags

from strategy_utils.ranking.settings import Settings


class _TupleParser(flags.ArgumentParser):
    def __init__(self, kind: type) -> None:
        self._kind = kind

    def parse(self, argument: object) -> tuple[int | str, ...]:
        items = argument if isinstance(argument, (tuple, list)) else str(argument).split(",")
        return tuple(self._kind(text) for item in items if (text := str(item).strip()))


class _PrecisionParser(flags.ArgumentParser):
    """Parses a switch that may also name the dtype, as Keras's policies do."""

    def parse(self, argument: object) -> str:
        text = str(argument).lower().removeprefix("mixed_")
        return {"true": "on", "1": "on", "false": "off", "0": "off", "": "off"}.get(text, text)


def define_settings(values: flags.FlagValues) -> None:
    """Defines one flag for each field of `Settings`."""
    definers = {
        bool: flags.DEFINE_bool,
        int: flags.DEFINE_integer,
        float: flags.DEFINE_float,
        str: flags.DEFINE_string,
    }
    for field in dataclasses.fields(Settings):
        described = (field.name, field.default, field.metadata["help"])
        kind: Any = (*typing.get_args(field.type), field.type)[0]
        if typing.get_origin(field.type) is tuple:
            flags.DEFINE(_TupleParser(kind), *described, values, flags.ListSerializer(","))
        elif field.name == "mixed_precision":
            flags.DEFINE(
                _PrecisionParser(), *described, values, flags.ArgumentSerializer(), boolean=True
            )
        else:
            definers[kind](*described, flag_values=values)


def settings_from(values: flags.FlagValues) -> Settings:
    given = {field.name: values[field.name].value for field in dataclasses.fields(Settings)}
    return Settings(**given | {"optimizer": given["optimizer"].lower()})


def given_in(values: flags.FlagValues) -> list[str]:
    """Returns the names of the flags that were given."""
    return [name for name in values if values[name].present]
