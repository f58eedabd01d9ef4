"""Walks a directory tree, following symbolic links."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hotseat.discovery.model import ScanResult

MAX_DEPTH = 12
_IGNORED_DIRECTORY_NAMES = ("__MACOSX", "__pycache__", "node_modules", "site-packages", "lost+found", "@eaDir")


class DirectoryListing(NamedTuple):
    path: Path
    file_paths: list[Path]
    subdirectories: list[Path]  # the caller may clear it to prune the walk


def walk_directories(root: Path, result: ScanResult) -> Iterator[DirectoryListing]:
    """Yield each directory, breadth first and in name order. Record the unreadable ones in `result`."""
    queue = deque([(root, 0)])
    visited_depths: dict[tuple[int, int], int] = {}
    while queue:
        directory, depth = queue.popleft()
        listing = None
        with result.skip_on_error(directory):
            stat = directory.stat()
            key = (stat.st_dev, stat.st_ino)
            # A link beside its target in `root` is a second name for a model. Any other repeat may be a cycle.
            if key not in visited_depths or visited_depths[key] == depth == 1:
                visited_depths[key] = depth
                listing = _list_directory(directory)
        if listing:
            yield listing
            queue += ((path, depth + 1) for path in listing.subdirectories if depth < MAX_DEPTH)


def _list_directory(directory: Path) -> DirectoryListing:
    listing = DirectoryListing(directory, [], [])
    for path in sorted(directory.iterdir(), key=lambda path: path.name):
        if not path.is_dir():
            listing.file_paths.append(path)
        elif not path.name.startswith(".") and path.name not in _IGNORED_DIRECTORY_NAMES:
            listing.subdirectories.append(path)
    return listing
