"""Gives a container access to the host's files, through another root directory."""

import os
from pathlib import Path

from nearfit.host.files import list_names

_MOST_LINKS = 40


class HostRoot:
    def __init__(self, root: Path) -> None:
        self._root = root

    @property
    def is_visible(self) -> bool:
        return os.path.isdir(self._root)

    def path(self, path: str) -> Path:
        return resolve_within(self._root, path) or self._root / path.lstrip("/")

    def stat(self, path: str) -> os.stat_result | None:
        """Returns None if the file does not exist."""
        try:
            return os.stat(f"{self._root}/{path}")
        except (OSError, ValueError):
            pass  # The path may contain an absolute link, which the kernel resolved from our own root.
        try:
            return os.stat(self.path(path))
        except (OSError, ValueError):
            return None

    def names(self, directory: str) -> list[str]:
        return list_names(self.path(directory)) if self.stat(directory) else []


INVISIBLE_HOST = HostRoot(Path(os.devnull))
"""A host root under which no file is visible."""


def resolve_within(root: Path, path: str) -> Path | None:
    """Follows symbolic links as if `root` were /. Returns None if they form a loop."""
    done: list[str] = []
    left, links = path.split("/")[::-1], 0
    while left:
        name = left.pop()
        if name in ("", ".", ".."):
            done = done[:-1] if name == ".." else done
            continue
        try:
            target = os.readlink(root.joinpath(*done, name))
        except OSError:
            done.append(name)
            continue
        if (links := links + 1) > _MOST_LINKS:
            return None
        done = [] if target.startswith("/") else done
        left += target.split("/")[::-1]
    return root.joinpath(*done)
