"""Classifies NVML's errors."""

from collections.abc import Callable
from typing import Any

import pynvml

from nearfit.host.gpus import FAILED, UNSUPPORTED

Error = pynvml.NVMLError
Handle = Any


def is_lost(error: pynvml.NVMLError) -> bool:
    return error.value in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)


def is_absent(error: pynvml.NVMLError) -> bool:
    return error.value in (
        pynvml.NVML_ERROR_NOT_SUPPORTED,
        pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
        pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    )


def reason(error: pynvml.NVMLError) -> str:
    """Returns why a query failed.

    If the GPU is lost, the error is raised again, as it affects every query.
    """
    if is_lost(error):
        raise error
    return UNSUPPORTED if is_absent(error) else FAILED


def optional(call: Callable[..., Any], *args: object) -> Any:
    """Returns None if the call fails, unless the GPU is lost."""
    try:
        return call(*args)
    except Error as error:
        reason(error)
    except UnicodeDecodeError:
        pass  # Some drivers return a name that is not text.
    return None


def if_supported(call: Callable[..., Any], *args: object) -> Any:
    """Returns None if the GPU or the driver does not support the call."""
    try:
        return call(*args)
    except Error as error:
        if not is_absent(error):
            raise
        return None
