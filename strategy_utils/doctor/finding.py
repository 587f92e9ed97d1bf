"""Defines a finding, which is one problem or note that the doctor reports."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """Gives a cause and a fix, a sentence each, under a stable `id`. A note fails no check."""

    id: str
    cause: str
    fix: str
    severity: Literal["problem", "note"] = "problem"

    def __str__(self) -> str:
        return f"{self.cause} {self.fix}"
