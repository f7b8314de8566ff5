"""What is wrong at present, by topic. Each message is logged once, and `nearfit status` lists them."""

import contextlib
import logging
import threading
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping

from nearfit.model.errors import NearfitError

log = logging.getLogger(__name__)


class Conditions:
    """Safe for any thread. Readers take no lock, because each change replaces the whole mapping."""

    def __init__(self) -> None:
        self._by_topic: Mapping[Hashable, tuple[str, ...]] = {}
        self._lock = threading.Lock()

    def current(self) -> list[str]:
        return list(dict.fromkeys(message for found in self._by_topic.values() for message in found))

    def of(self, *topics: Hashable) -> list[str]:
        return [message for topic in topics for message in self._by_topic.get(topic, ())]

    def set(self, topic: Hashable, messages: Iterable[str]) -> None:
        found = tuple(filter(None, messages))
        if found == self._by_topic.get(topic, ()):
            return
        with self._lock:
            known = self.current()
            self._by_topic = {key: value for key, value in {**self._by_topic, topic: found}.items() if value}
        for message in found:
            if message not in known:
                log.warning("%s", message)

    def retain(self, kind: str, subjects: Container[Hashable]) -> None:
        """Clears the topics of this kind that are about anything else."""
        for subject in self.subjects(kind):
            if subject not in subjects:
                self.set((kind, subject), [])

    def subjects(self, kind: str) -> list[Hashable]:
        """Of the topics that have the form (kind, subject)."""
        return [topic[1] for topic in self._by_topic if isinstance(topic, tuple) and topic[0] == kind]

    @contextlib.contextmanager
    def noting(self, topic: Hashable) -> Iterator[None]:
        """A failure inside becomes the topic's message and goes no further. Success clears it."""
        try:
            yield
        except (NearfitError, OSError) as error:
            self.set(topic, [str(error)])
        else:
            self.set(topic, [])
