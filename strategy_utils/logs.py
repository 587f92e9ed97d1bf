"""Sets up the package's logger, `logging.getLogger("strategy_utils")`."""

import logging
import sys
import weakref
from collections.abc import Iterable
from typing import Any

log = logging.getLogger("strategy_utils")


class _FallbackHandler(logging.Handler):
    """Prints to stderr while the program has no log handler of its own.

    Python's own last resort drops INFO, which would hide a job that is waiting for its peers.
    """

    def emit(self, record: logging.LogRecord) -> None:
        if not (log.propagate and logging.getLogger().handlers):
            level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
            print(f"strategy_utils: {level}{self.format(record)}", file=sys.stderr, flush=True)


log.addHandler(_FallbackHandler())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


_logged_by_model: "weakref.WeakKeyDictionary[Any, set[str]]" = weakref.WeakKeyDictionary()


def unlogged_messages(model: object, messages: Iterable[str]) -> list[str]:
    """Returns the messages not yet logged for this model, and records them as logged."""
    logged = _logged_by_model.setdefault(model, set())
    new = [message for message in messages if message not in logged]
    logged.update(new)
    return new
