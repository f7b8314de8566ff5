"""Records NVML's raw replies beneath pynvml, and replays them to pynvml without a driver.

docs/gpu-check.md describes the file.
"""

import contextlib
import ctypes
import json
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TextIO
from unittest import mock

import pynvml

FORMAT = 1

Call = dict[str, Any]


def _buffer(argument: Any) -> Any:
    """The memory that NVML may write to through this argument, if any."""
    return argument if isinstance(argument, ctypes.Array) else getattr(argument, "_obj", None)


def _hex(buffer: Any) -> str:
    return bytes(buffer).rstrip(b"\0").hex()


def _describe(argument: Any) -> Any:
    if (buffer := _buffer(argument)) is not None:
        return {"size": ctypes.sizeof(buffer), "in": _hex(buffer)}
    if isinstance(argument, ctypes._Pointer):
        return ctypes.cast(argument, ctypes.c_void_p).value
    value = getattr(argument, "value", argument)
    return value.decode() if isinstance(value, bytes) else value


def _intercept(answer: Callable[[str], Any]) -> contextlib.AbstractContextManager[Any]:
    """Intercepts pynvml's function lookup. The text of an error is not a reply to record."""
    real = pynvml._nvmlGetFunctionPointer
    return mock.patch.object(
        pynvml, "_nvmlGetFunctionPointer", lambda name: (real if name == "nvmlErrorString" else answer)(name)
    )


class Recorder:
    def __init__(self, file: TextIO, **header: Any) -> None:
        self._file, self._began = file, time.monotonic()
        self._write({"format": FORMAT, **header})

    def _write(self, line: dict[str, Any]) -> None:
        print(json.dumps(line, separators=(",", ":")), file=self._file, flush=True)

    @contextlib.contextmanager
    def step(self, step: str, **facts: Any) -> Iterator[None]:
        """Writes one line, with these facts and all the calls made inside."""
        calls: list[Call] = []
        look_up, at = pynvml._nvmlGetFunctionPointer, round(time.monotonic() - self._began, 3)

        def recorded(name: str) -> Callable[..., int]:
            function = look_up(name)

            def call(*arguments: Any) -> int:
                described = list(map(_describe, arguments))
                code = function(*arguments)
                for entry, buffer in zip(described, map(_buffer, arguments), strict=True):
                    if buffer is not None:
                        entry["out"] = _hex(buffer)
                calls.append({"call": name, "args": described, "code": code})
                return code

            return call

        try:
            with _intercept(recorded):
                yield
        finally:
            self._write({"step": step, "at": at, **facts, "calls": calls})


def _question(name: str, described: list[Any]) -> tuple[Any, ...]:
    """Identifies a call. A buffer may hold addresses, so usually only its size counts."""
    if name == "nvmlDeviceGetProcessUtilization":
        described = described[:-1]  # The time of day.
    part = "in" if name == "nvmlDeviceGetFieldValues" else "size"
    return name, *((entry[part],) if isinstance(entry, dict) else entry for entry in described)


class Player:
    """Answers a call with the step's replies in order.

    After that it repeats the last reply, in later steps too.
    """

    def __init__(self) -> None:
        self._replies: dict[tuple[Any, ...], deque[Call]] = {}

    @contextlib.contextmanager
    def step(self, line: dict[str, Any]) -> Iterator[None]:
        fresh: dict[tuple[Any, ...], deque[Call]] = {}
        for call in line["calls"]:
            fresh.setdefault(_question(call["call"], call["args"]), deque()).append(call)
        self._replies |= fresh
        with (
            mock.patch.object(pynvml, "_LoadNvmlLibrary"),
            _intercept(lambda name: lambda *arguments: self._answer(name, arguments)),
        ):
            yield

    def _answer(self, name: str, arguments: tuple[Any, ...]) -> int:
        replies = self._replies.get(_question(name, list(map(_describe, arguments))))
        if not replies:
            return pynvml.NVML_ERROR_FUNCTION_NOT_FOUND
        reply = replies.popleft() if len(replies) > 1 else replies[0]
        for entry, buffer in zip(reply["args"], map(_buffer, arguments), strict=True):
            if buffer is not None:
                size = ctypes.sizeof(buffer)
                ctypes.memmove(ctypes.byref(buffer), bytes.fromhex(entry["out"]).ljust(size, b"\0"), size)
        return reply["code"]
