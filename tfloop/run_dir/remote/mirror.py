"""The local copy of a run's folder in a bucket. The bucket is what counts."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path

from tfloop import storage
from tfloop.errors import InputError, RunError, log
from tfloop.run_dir.remote.lease import Lease
from tfloop.run_dir.remote.uploads import Mark, Synced, Uploads
from tfloop.storage import files
from tfloop.util.pools import Pool

_CHECKPOINT = re.compile(r"checkpoints/(step|epoch)-\d+\.npz")
_OURS = re.compile(
    r"flags\.cfg|metrics\.jsonl|report\.html|frozen\.npz|(model|data|command|tracking|time)\.json"
    rf"|best/(weights\.npz|thresholds\.json)|{_CHECKPOINT.pattern}"
)
# What trackers and callbacks may go on with.
_CONTINUED = re.compile(r"(tensorboard/events\.out\.tfevents\.)?[^./][^/]*")
_LARGEST_CONTINUED = 16 << 20
_mirrors: dict[tuple[int, str], "Mirror"] = {}
_making = threading.Lock()


def mirror_of(place: str | os.PathLike[str]) -> "Mirror | None":
    """This process's copy of a URL, by that URL or by its own path. None for any other path."""
    with _making:
        if not storage.is_url(place):
            return next((m for m in _mirrors.values() if m.path == Path(place)), None)
        key = os.getpid(), str(place).rstrip("/")
        if key not in _mirrors:
            _mirrors[key] = Mirror(key[1])
        return _mirrors[key]


class Mirror:
    """A checkpoint is an empty file here until it is fetched.

    Attributes:
        uploads: While this process holds the run.
    """

    def __init__(self, url: str) -> None:
        self.url, self.path = url, storage.stand_in(url)
        self.path.mkdir()
        self.exists = False
        self.uploads: Uploads | None = None
        self._synced: dict[str, Synced] = {}
        # Noted, not inferred: a file that a cleaner took from here must stay in the bucket.
        self._removed: set[str] = set()
        self._lock = threading.RLock()

    def refresh(self, *, to_write: bool = False) -> None:
        """Takes over the bucket's state, unless this process is the one that writes it."""
        with self._lock:
            if self.uploads:
                return
            # Checkpoints first: what a running job uploads before one is then there too.
            folders = ["checkpoints/", "best/", *["tensorboard/"] * to_write, ""]
            found = {
                entry.url[len(self.url) + 1 :]: entry
                for folder in folders
                for entry in storage.entries(f"{self.url}/{folder}", deep=False)
            }
            self.exists, self._removed = bool(found), set()
            for path in [*self.path.glob("*"), *self.path.glob("*/*")]:
                if _OURS.fullmatch(name := self._name(path)) and name not in found:
                    path.unlink()
            for name in self._synced.keys() - found.keys():
                if f"{os.path.dirname(name)}/".lstrip("/") in folders:
                    del self._synced[name]
                    (self.path / name).unlink(missing_ok=True)
            stale = [entry for name, entry in found.items() if self._wants(name, entry, to_write)]
            with Pool(8) as pool:
                list(pool.map(self._pull, stale))

    def fetch(self, path: Path) -> bool:
        """Fills in a checkpoint. False if a running job has pruned it; then there are newer."""
        with self._lock:
            known = self._synced.get(self._name(path))
            if (
                known
                and known.mark == Mark.of(path)
                and known.entry.size
                and not path.stat().st_size
            ):
                self._pull(known.entry, whole=True)
            if path.exists():
                return True
            self.refresh()
            return False

    def remove(self, path: Path) -> None:
        """Has the next upload delete that file's object."""
        with self._lock:
            self._removed.add(self._name(path))

    def push(self) -> None:
        with self._lock:
            if self.uploads:
                if self.uploads.wait(0):  # Nothing under way can bring back what is deleted.
                    self._removed &= self._synced.keys()
                self.uploads.add(self._removed)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the lease, and at the end waits until the bucket has all that was written."""
        with Lease(self.url) as lease:
            with self._lock:
                self.refresh(to_write=True)
                self.uploads = uploads = Uploads(self.path, self.url, self._synced, lease)
            try:
                try:
                    yield
                except Exception as error:
                    try:
                        self.push()
                        uploads.wait()
                    except RunError as failure:  # It must not hide why the run ended.
                        if str(failure) != str(error):
                            log.warning(str(failure))
                    raise
                self.push()
                uploads.wait()
            finally:
                uploads.cancel()
                self.uploads = None

    @contextlib.contextmanager
    def publishing(self, path: Path) -> Iterator[None]:
        """Uploads what the block writes to `path`: at once, or in its turn during a claim."""
        with self._lock:
            yield
            if not self.uploads:
                url = f"{self.url}/{self._name(path)}"
                try:
                    storage.upload(path, url)
                except InputError as error:
                    raise RunError(f"Cannot write {url}. {error}") from error

    def _name(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def _wants(self, name: str, entry: storage.Entry, to_write: bool) -> bool:
        known = self._synced.get(name)
        if _OURS.fullmatch(name):
            return known != (entry, Mark.of(self.path / name))
        continued = _CONTINUED.fullmatch(name) and entry.size <= _LARGEST_CONTINUED
        return bool(to_write and continued) and not (known and known.entry == entry)

    def _pull(self, entry: storage.Entry, whole: bool = False) -> None:
        name = entry.url[len(self.url) + 1 :]
        path = self.path / name
        try:
            with files.replacing(path) as file:
                if whole or not _CHECKPOINT.fullmatch(name):
                    storage.download(entry, file)
            self._synced[name] = Synced(entry, Mark.of(path))
        except storage.Missing:  # Deleted since it was listed.
            self._synced.pop(name, None)
            path.unlink(missing_ok=True)
