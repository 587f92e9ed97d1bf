"""Defines a trial, which `strategy-utils bench` asks of a script through the environment."""

import dataclasses
import json
import os
from typing import Any, ClassVar

from strategy_utils.errors import UsageError

BENCH_VARIABLE = "STRATEGY_UTILS_BENCH"
FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Trial:
    """Asks `fit` to time `steps` steps, write a record to `output` and end the program."""

    output: str
    steps: int = 200
    flags: dict[str, Any] = dataclasses.field(default_factory=dict)  # Replace the script's own.
    xla: bool | None = None  # Replaces what the script gave `compile`.

    flags_were_read: ClassVar[bool] = False

    @classmethod
    def from_environment(cls) -> "Trial | None":
        """Returns the trial that STRATEGY_UTILS_BENCH asks for, as JSON or a path, or None."""
        text = os.environ.get(BENCH_VARIABLE)
        if not text:
            return None
        try:
            return cls(**json.loads(text)) if text.startswith("{") else cls(text)
        except (ValueError, TypeError) as error:
            raise UsageError(
                f"{BENCH_VARIABLE} must be a path, or JSON with output and steps: {error}"
            ) from None

    def environment(self) -> dict[str, str]:
        """Returns the environment variable that asks for this trial."""
        return {BENCH_VARIABLE: json.dumps(dataclasses.asdict(self))}

    def strategy_flags(self, values: dict[str, Any]) -> dict[str, Any]:
        Trial.flags_were_read = True
        keeps_cpu = values["num_gpus"] == 0 and self.flags.get("strategy") != "mirrored"
        return {**values, **self.flags, **({"num_gpus": 0} if keeps_cpu else {})}
