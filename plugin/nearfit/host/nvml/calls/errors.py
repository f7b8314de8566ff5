"""What NVML's failures mean."""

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
    """Raises again if the GPU is lost, since that is no single query's failure."""
    if is_lost(error):
        raise error
    return UNSUPPORTED if is_absent(error) else FAILED


def optional(call: Callable[..., Any], *args: object) -> Any:
    """None for any failure short of a lost GPU."""
    try:
        return call(*args)
    except Error as error:
        reason(error)
    except UnicodeDecodeError:
        pass  # Some drivers return a name that is not text.
    return None


def if_supported(call: Callable[..., Any], *args: object) -> Any:
    """None where the GPU or the driver lacks the call."""
    try:
        return call(*args)
    except Error as error:
        if not is_absent(error):
            raise
        return None
