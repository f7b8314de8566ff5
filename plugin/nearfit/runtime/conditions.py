"""What is wrong with the node at present. Each problem is logged once, and `status` lists them."""

import contextlib
import logging
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping

from nearfit.model.errors import NearfitError

log = logging.getLogger(__name__)


class Conditions:
    """Any thread may call `current`. One thread changes them."""

    def __init__(self) -> None:
        self._by_topic: Mapping[Hashable, tuple[str, ...]] = {}

    def current(self) -> list[str]:
        return list(dict.fromkeys(message for found in self._by_topic.values() for message in found))

    def of(self, *topics: Hashable) -> list[str]:
        return [message for topic in topics for message in self._by_topic.get(topic, ())]

    def set(self, topic: Hashable, messages: Iterable[str]) -> None:
        found, known = tuple(filter(None, messages)), self._by_topic.get(topic, ())
        if found == known:
            return
        for message in found:
            if message not in known:
                log.warning("%s", message)
        self._by_topic = {key: value for key, value in {**self._by_topic, topic: found}.items() if value}

    def forget(self, is_over: Callable[[Hashable], bool]) -> None:
        self._by_topic = {topic: found for topic, found in self._by_topic.items() if not is_over(topic)}

    @contextlib.contextmanager
    def noting(self, topic: Hashable) -> Iterator[None]:
        """A failure inside becomes the topic's problem and goes no further. Success clears it."""
        try:
            yield
        except (NearfitError, OSError) as error:
            self.set(topic, [str(error)])
        else:
            self.set(topic, [])
