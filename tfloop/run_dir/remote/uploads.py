"""Sends a run's files to its bucket beside the training, in an order that any kill may cut."""

import dataclasses
import os
import shutil
import tempfile
import threading
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from tfloop import storage
from tfloop.errors import InputError, RunError
from tfloop.run_dir.remote.lease import Lease
from tfloop.storage import files

_STEP = "checkpoints/step-"


class Mark(NamedTuple):
    """Changes when a local file does, but not when it gets another link."""

    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, path: Path) -> "Mark | None":
        try:
            status = path.stat()
        except FileNotFoundError:
            return None
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


class Synced(NamedTuple):
    """An object, and the local file that was the same."""

    entry: storage.Entry
    mark: Mark | None


@dataclasses.dataclass
class _Snapshot:
    links: Path  # A folder of hard links, which outlast the replacing and pruning of the files.
    changed: dict[str, Mark]
    removed: list[str]


class Uploads:
    """Brings `url` to the state of the folder `path`, and keeps `synced` up to date."""

    def __init__(self, path: Path, url: str, synced: dict[str, Synced], lease: Lease) -> None:
        self._path, self._url, self._synced, self._lease = path, url, synced, lease
        self._queue: list[_Snapshot] = []  # The one under way, and at most one that waits.
        self._failure: Exception | None = None
        self._change = threading.Condition()

    def add(self, removed: Collection[str]) -> None:
        """Takes the files as they are now, and returns at once."""
        self.check()
        with files.writing(self._path):
            snapshot = self._snapshot(removed)
        with self._change:
            # The first is never replaced. So a new run's first checkpoint arrives before a history
            # of two epochs, which without one would be taken for a run that has lost them.
            outdated, self._queue[1:] = self._queue[1:], [snapshot]
            if len(self._queue) == 1:
                threading.Thread(target=self._work, name="tfloop-uploads", daemon=True).start()
        for old in outdated:
            shutil.rmtree(old.links, ignore_errors=True)

    def wait(self, seconds: float | None = None) -> bool:
        """Whether all that was added has arrived."""
        with self._change:
            done = self._change.wait_for(lambda: not self._queue, seconds)
        self.check()
        return done

    def check(self) -> None:
        if self._failure:
            raise self._failure
        self._lease.check()

    def cancel(self) -> None:
        self._failure = self._failure or RunError(f"The uploads to {self._url} were cancelled.")

    def _snapshot(self, removed: Collection[str]) -> _Snapshot:
        links = Path(tempfile.mkdtemp(prefix=".snapshot-", dir=self._path.parent))
        changed = {}
        for name in self._names():
            mark = Mark.of(self._path / name)
            if mark and not self._has(name, mark):
                (links / name).parent.mkdir(parents=True, exist_ok=True)
                try:
                    _link(self._path / name, links / name)
                except FileNotFoundError:  # A callback's thread has just removed it.
                    continue
                changed[name] = mark
        gone = [name for name in sorted(removed) if not (self._path / name).exists()]
        return _Snapshot(links, changed, gone)

    def _names(self) -> Iterator[str]:
        for parent, _, names in os.walk(self._path):
            for path in (Path(parent, name) for name in names):
                if path.is_file() and path.name != ".lock" and path.suffix != files.PARTIAL:
                    yield path.relative_to(self._path).as_posix()

    def _has(self, name: str, mark: Mark) -> bool:
        known = self._synced.get(name)
        return known is not None and known.mark == mark

    def _work(self) -> None:
        more = True
        while more:
            snapshot = self._queue[0]
            try:
                self._apply(snapshot)
            except InputError as error:  # Such as credentials that have expired.
                self._failure = RunError(f"{error} What was saved before is whole.")
            except Exception as error:
                self._failure = error
            shutil.rmtree(snapshot.links, ignore_errors=True)
            with self._change:
                del self._queue[0]
                more = bool(self._queue)
                self._change.notify_all()

    def _apply(self, snapshot: _Snapshot) -> None:
        """A checkpoint follows all that it relies on, and precedes the removal of older ones."""
        names = sorted(snapshot.changed)
        steps = [name for name in reversed(names) if name.startswith(_STEP)]
        epochs = [name for name in names if name.startswith("checkpoints/epoch-")]
        last = [name for name in names if name == "command.json"]
        others = sorted(set(names) - {*steps, *epochs, *last}, key=lambda n: (n != "frozen.npz", n))
        self._delete([name for name in snapshot.removed if not name.startswith(_STEP)])
        for name in others + epochs + steps[:1]:
            self._send(snapshot, name)
        for name in steps[1:]:  # Only for falling back on, so a newer one goes before them.
            if len(self._queue) == 1:
                self._send(snapshot, name)
        for name in last:
            self._send(snapshot, name)
        self._delete([name for name in snapshot.removed if name.startswith(_STEP)])

    def _send(self, snapshot: _Snapshot, name: str) -> None:
        mark, link, url = snapshot.changed[name], snapshot.links / name, f"{self._url}/{name}"
        if self._has(name, mark):
            return
        try:
            with storage.guarded(self._may_write):
                storage.upload(link, url, mark.size)
        except InputError:
            if link.stat().st_size >= mark.size:
                raise
            return  # A callback is rewriting it in place. The next snapshot has it.
        self._synced[name] = Synced(storage.entry(url), mark)

    def _delete(self, names: list[str]) -> None:
        for name in names:
            if name in self._synced:
                with storage.guarded(self._may_write):
                    storage.delete(f"{self._url}/{name}")
                self._synced.pop(name, None)

    def _may_write(self) -> None:
        self.check()
        self._lease.confirm()


def _link(path: Path, link: Path) -> None:
    try:
        os.link(path.resolve(), link)
    except OSError:  # Not every file system has hard links.
        shutil.copyfile(path, link)
