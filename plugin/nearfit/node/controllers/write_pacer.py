"""When a controller may next write to the node's object. It does no I/O, and is given the time."""

_SECONDS_PER_WRITE = 1.0
_SHORTEST_PAUSE = 1.0
_LONGEST_PAUSE = 60.0


class WritePacer:
    """It allows a burst and then one write a second, and slows down after failures and in a fight."""

    def __init__(self, burst: int) -> None:
        self._allowance = (burst - 1) * _SECONDS_PER_WRITE
        self._paid_until = self._last_write = float("-inf")
        self._failure_pause = self._fight_pause = 0.0
        self._has_written_goal = False

    def delay(self, now: float) -> float:
        pause = max(self._failure_pause, self._fight_pause)
        return max(0, self._paid_until - self._allowance - now, self._last_write + pause - now)

    def on_new_goal(self) -> None:
        """The controller wants something else than before, so its next write is not part of a fight."""
        self._has_written_goal, self._fight_pause = False, 0

    def on_write(self, now: float, *, failed: bool) -> None:
        if now - self._last_write > 2 * _LONGEST_PAUSE:
            self.on_new_goal()
        self._paid_until, self._last_write = max(self._paid_until, now) + _SECONDS_PER_WRITE, now
        self._failure_pause = _doubled(self._failure_pause) if failed else 0
        if not failed:
            # To write the same thing again means that another writer has undone it.
            self._fight_pause = _doubled(self._fight_pause) if self._has_written_goal else 0
            self._has_written_goal = True


def _doubled(pause: float) -> float:
    return min(max(2 * pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
