"""The package's logger, `logging.getLogger("strategy_utils")`."""

import logging
import sys
import weakref
from collections.abc import Iterable
from typing import Any

log = logging.getLogger("strategy_utils")


class _UnlessConfigured(logging.Handler):
    """Prints to stderr while the program has no log handler of its own.

    Python's own last resort drops INFO, which would hide a job that is waiting for its peers.
    """

    def emit(self, record: logging.LogRecord) -> None:
        if not (log.propagate and logging.getLogger().handlers):
            level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
            print(f"strategy_utils: {level}{self.format(record)}", file=sys.stderr, flush=True)


log.addHandler(_UnlessConfigured())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


_said: "weakref.WeakKeyDictionary[Any, set[str]]" = weakref.WeakKeyDictionary()


def unlogged_messages(model: object, messages: Iterable[str]) -> list[str]:
    """Those of the messages that are new for this model. From now on they are not."""
    said = _said.setdefault(model, set())
    new = [message for message in messages if message not in said]
    said.update(new)
    return new
