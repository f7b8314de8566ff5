import os
import time

PATIENCE = int(os.environ.get("LAB_PATIENCE", "1"))


def eventually(check, seconds=20):
    """Returns the first true result. Until the deadline, a failed assertion or look-up means "not yet"."""
    deadline = time.monotonic() + seconds * PATIENCE
    while True:
        late = time.monotonic() > deadline
        try:
            if result := check():
                return result
            assert not late, f"still {result!r} after {seconds} s"
        except (AssertionError, KeyError, OSError):
            if late:
                raise
        time.sleep(0.05 * PATIENCE)
