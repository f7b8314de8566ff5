"""The services' log: one line for each record, as text or as JSON."""

import json
import logging
import os
import re
import select
import sys
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

_STDERR = 2
_WRITE_TIMEOUT = 0.05
_FIELDS = ("event", "pod_uid", "resource", "gpu", "uuid")
# A quoted span is someone else's text, and is skipped. A static pod's UID has no dashes.
_QUOTE_OR_POD_UID = re.compile(r"""(?<!\w)(['"])(?:\\.|[^\\])*?\1|(?<=[Pp]od )(?P<uid>[0-9a-f-]{32,36})\b""")
_CONTROLS = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160))}


class _Formatter(logging.Formatter):
    find_pod: Callable[[str], str | None] | None = None

    def message(self, record: logging.LogRecord) -> str:
        if (find := self.find_pod) is None:
            return record.getMessage()
        return _QUOTE_OR_POD_UID.sub(lambda m: (m["uid"] and find(m["uid"])) or m[0], record.getMessage())


class _Text(_Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record)} {record.levelname} {self.message(record).translate(_CONTROLS)}"


class _Json(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": self.message(record),
        }
        line |= {name: getattr(record, name) for name in _FIELDS if hasattr(record, name)}
        if self.find_pod and "pod_uid" in line and (name := self.find_pod(line["pod_uid"])):
            line["pod"] = name
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _NonBlocking(logging.Handler):
    """Drops what a full pipe will not take: the thread that logs may be the one that answers the kubelet."""

    _stalled = _cut = False

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = b"\n" * self._cut + f"{self.format(record)}\n".encode(errors="backslashreplace")
            while line:
                self._stalled = not select.select([], [_STDERR], [], 0 if self._stalled else _WRITE_TIMEOUT)[
                    1
                ]
                if self._stalled:
                    return
                line = line[os.write(_STDERR, line[: select.PIPE_BUF]) :]
                self._cut = bool(line)
        except OSError:
            pass  # There is nowhere left to say so.
        except Exception:
            self.handleError(record)


def name_pods(find: Callable[[str], str | None]) -> None:
    """Has "pod UID" logged as "pod NAMESPACE/NAME" wherever `find` knows the pod.

    The kubelet's files and the node's state have only UIDs, so the code that writes a message has no name.
    """
    for handler in logging.getLogger().handlers:
        if isinstance(handler.formatter, _Formatter):
            handler.formatter.find_pod = find


def set_up(level: str, form: str) -> None:
    handler = _NonBlocking()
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
