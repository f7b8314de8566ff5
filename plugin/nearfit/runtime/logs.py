"""The services' log: one line for each record, as text or as JSON."""

import json
import logging
import os
import select
import sys
import threading
from datetime import UTC, datetime
from typing import Any

_STDERR = 2
_PATIENCE = 0.05
_FIELDS = ("event", "pod_uid", "resource", "gpu", "uuid")
_CONTROLS = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160))}


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record)} {record.levelname} {record.message.translate(_CONTROLS)}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        line |= {name: getattr(record, name) for name in _FIELDS if hasattr(record, name)}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _Impatient(logging.Handler):
    """Drops what a full pipe will not take: the thread that logs may be the one that answers the kubelet."""

    _stalled = _cut = False

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = b"\n" * self._cut + f"{self.format(record)}\n".encode(errors="backslashreplace")
            while line:
                self._stalled = not select.select([], [_STDERR], [], 0 if self._stalled else _PATIENCE)[1]
                if self._stalled:
                    return
                line = line[os.write(_STDERR, line[: select.PIPE_BUF]) :]
                self._cut = bool(line)
        except OSError:
            pass  # There is nowhere left to say so.
        except Exception:
            self.handleError(record)


def set_up(level: str, form: str) -> None:
    handler = _Impatient()
    handler.setFormatter(_Json() if form == "json" else _Text())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    log = logging.getLogger("nearfit")
    log.setLevel(level.upper())
    sys.excepthook = lambda _, error, __: log.critical("crashed", exc_info=error)

    def crash(failure: threading.ExceptHookArgs) -> None:
        """A process that has lost a thread would pass its probes while part of its work stood still."""
        log.critical("a thread crashed", exc_info=failure.exc_value)
        os._exit(1)

    threading.excepthook = crash
