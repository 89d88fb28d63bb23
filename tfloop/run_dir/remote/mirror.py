"""The local copy of a run's folder in a bucket.

The bucket holds the run, and the copy may be thrown away. A file's name is here always its path
inside the run's folder, such as "best/weights.npz".
"""

import contextlib
import os
import re
import threading
from collections.abc import Collection, Iterator
from pathlib import Path

from tfloop import storage
from tfloop.errors import InputError, RunError, log
from tfloop.run_dir.remote.lease import Lease
from tfloop.run_dir.remote.uploads import CopyVersion, Synced, Uploads
from tfloop.storage import atomic
from tfloop.util.pools import Pool

_CHECKPOINT = re.compile(r"checkpoints/(step|epoch)-\d+\.npz")
# The files that tfloop itself keeps in a run's folder. Every copy has them.
_RUN_FILE = re.compile(
    r"flags\.cfg|metrics\.jsonl|report\.html|(frozen|augmented|teacher)\.npz"
    r"|(model|data|command|tracking|time)\.json"
    rf"|best/(weights\.npz|thresholds\.json)|{_CHECKPOINT.pattern}"
)
# The files that trackers and callbacks may append to on resuming: TensorBoard's events, and any
# top-level file that is not hidden. Only the lease holder's copy has them.
_CALLBACK_FILE = re.compile(r"(tensorboard/events\.out\.tfevents\.)?[^./][^/]*")
_LARGEST_CALLBACK_FILE_BYTES = 16 << 20

# The folders to list; "" is the top. Checkpoints come first: whatever a running job has uploaded
# before one of them is then in the later listings too.
_READERS_FOLDERS = ("checkpoints/", "best/", "")
_WRITERS_FOLDERS = ("checkpoints/", "best/", "tensorboard/", "")
_DOWNLOAD_THREADS = 8

# By process id and URL, so that a forked child makes copies of its own.
_mirrors: dict[tuple[int, str], "Mirror"] = {}
_mirrors_lock = threading.Lock()


def mirror_of(place: str | os.PathLike[str]) -> "Mirror | None":
    """Returns this process's copy of a run in a bucket, or None if `place` is an ordinary path.

    `place` is the run's URL, for which the first call makes an empty copy, or that copy's path.
    """
    with _mirrors_lock:
        if storage.is_url(place):
            url = str(place).rstrip("/")
            key = (os.getpid(), url)
            if key not in _mirrors:
                _mirrors[key] = Mirror(url)
            return _mirrors[key]
        for mirror in _mirrors.values():
            if mirror.path == Path(place):
                return mirror
        return None


class Mirror:
    """The local copy of a run's folder in a bucket.

    `refresh` downloads the bucket's changes. While this process holds the run's lease, inside
    `claimed`, the direction is reversed: `push` uploads the local changes.

    Checkpoints are large and seldom needed, so each is an empty file here until it is fetched.

    Attributes:
        url: The folder in the bucket.
        path: The local folder.
        exists: Whether the bucket held anything under `url` at the last refresh.
        uploads: The queue of uploads while this process holds the run's lease, and otherwise None.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self.path = storage.stand_in(url)
        self.path.mkdir()
        self.exists = False
        self.uploads: Uploads | None = None
        self._synced: dict[str, Synced] = {}  # By name.
        # Removals are noted, not inferred from a file's absence: one that a cleaner of temporary
        # files took from here must stay in the bucket.
        self._removed: set[str] = set()
        self._lock = threading.RLock()

    def refresh(self, *, to_write: bool = False) -> None:
        """Makes the local copy match the bucket, unless this process holds the run's lease.

        With `to_write`, the files of trackers and callbacks are downloaded too.
        """
        with self._lock:
            if self.uploads:
                return
            folders = _WRITERS_FOLDERS if to_write else _READERS_FOLDERS
            entry_by_name = self._list_bucket(folders)
            self.exists = bool(entry_by_name)
            self._removed = set()
            self._drop_unlisted_files(entry_by_name.keys(), folders)
            wanted = [
                entry for entry in entry_by_name.values() if self._needs_download(entry, to_write)
            ]
            with Pool(_DOWNLOAD_THREADS) as pool:
                list(pool.map(self._download, wanted))  # Taking the results raises any error.

    def fetch(self, path: Path) -> bool:
        """Downloads a checkpoint if its file is still an empty placeholder.

        Returns False if a running job has pruned it from the bucket. The local run folder is then
        refreshed, so that it shows the newer checkpoints.
        """
        with self._lock:
            synced = self._synced.get(self._name_of_path(path))
            if synced is not None and _is_placeholder(path, synced):
                self._download(synced.entry, even_checkpoint=True)
            if path.exists():
                return True
            self.refresh()
            return False

    def remove(self, path: Path) -> None:
        """Notes that a local file was removed on purpose, so that `push` deletes its object."""
        with self._lock:
            self._removed.add(self._name_of_path(path))

    def push(self) -> None:
        """Queues the upload of the local copy as it is now, if this process holds the lease."""
        with self._lock:
            if self.uploads is None:
                return
            is_idle = self.uploads.wait(seconds=0)
            if is_idle:
                # No upload under way can bring an object back, so forget those that are deleted.
                self._removed &= self._synced.keys()
            self.uploads.add(self._removed)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the run's lease in a `with` block, then uploads all changes and waits for them.

        It waits after an error in the block too, but not after a KeyboardInterrupt.

        Raises:
            BlockingIOError: If another job holds the lease.
        """
        with Lease(self.url) as lease:
            with self._lock:
                self.refresh(to_write=True)
                uploads = Uploads(self.path, self.url, self._synced, lease)
                self.uploads = uploads
            try:
                yield
            except Exception as error:
                try:
                    self.push()
                    uploads.wait()
                except RunError as upload_failure:  # It must not hide why the run ended.
                    if str(upload_failure) != str(error):
                        log.warning(str(upload_failure))
                raise
            else:
                self.push()
                uploads.wait()
            finally:
                try:
                    uploads.cancel()
                finally:  # A second Ctrl-C ends that wait.
                    self.uploads = None

    @contextlib.contextmanager
    def publishing(self, path: Path) -> Iterator[None]:
        """Uploads the file that a `with` block writes to `path`, when the block ends.

        Meanwhile `refresh` is blocked, since it would undo the write. If this process holds the
        run's lease, the upload is left to the next `push`.
        """
        with self._lock:
            yield
            if self.uploads is None:
                url = f"{self.url}/{self._name_of_path(path)}"
                try:
                    storage.upload(path, url)
                except InputError as error:
                    raise RunError(f"Cannot write {url}. {error}") from error

    def _name_of_path(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def _name_of_entry(self, entry: storage.Entry) -> str:
        return entry.url.removeprefix(f"{self.url}/")

    def _list_bucket(self, folders: Collection[str]) -> dict[str, storage.Entry]:
        """Lists these subfolders of the run in order, and returns the entries by relative path."""
        entry_by_name = {}
        for folder in folders:
            for entry in storage.entries(f"{self.url}/{folder}", deep=False):
                entry_by_name[self._name_of_entry(entry)] = entry
        return entry_by_name

    def _drop_unlisted_files(self, listed_names: Collection[str], folders: Collection[str]) -> None:
        """Deletes the local files that the bucket's listing of `folders` does not contain.

        Only tfloop's own files are deleted, and any others that the bucket once had.
        """
        for path in [*self.path.glob("*"), *self.path.glob("*/*")]:
            name = self._name_of_path(path)
            if _RUN_FILE.fullmatch(name) and name not in listed_names:
                path.unlink()
        for name in list(self._synced):
            if name not in listed_names and _folder_of(name) in folders:
                del self._synced[name]
                (self.path / name).unlink(missing_ok=True)

    def _needs_download(self, entry: storage.Entry, to_write: bool) -> bool:
        """Tells whether an object belongs in the copy, and is missing or out of date there."""
        name = self._name_of_entry(entry)
        synced = self._synced.get(name)
        if _RUN_FILE.fullmatch(name):
            # Local changes count too, and are undone.
            return synced != Synced(entry, CopyVersion.of(self.path / name))
        if not to_write or not _CALLBACK_FILE.fullmatch(name):
            return False
        if entry.size > _LARGEST_CALLBACK_FILE_BYTES:
            return False
        return synced is None or synced.entry != entry

    def _download(self, entry: storage.Entry, *, even_checkpoint: bool = False) -> None:
        """Downloads an object into the local copy, or deletes its file if the object is gone.

        A checkpoint only gets an empty placeholder file, unless `even_checkpoint`.
        """
        name = self._name_of_entry(entry)
        path = self.path / name
        try:
            with atomic.replacing(path) as file:
                if even_checkpoint or not _CHECKPOINT.fullmatch(name):
                    storage.download(entry, file)
            self._synced[name] = Synced(entry, CopyVersion.of(path))
        except storage.Missing:  # It was deleted since it was listed.
            self._synced.pop(name, None)
            path.unlink(missing_ok=True)


def _folder_of(name: str) -> str:
    """Returns a relative path's folder: "best/" for "best/weights.npz", "" for "flags.cfg"."""
    folder, slash, _ = name.rpartition("/")
    return folder + slash


def _is_placeholder(path: Path, synced: Synced) -> bool:
    """Tells whether `path` is still the empty placeholder of an object not yet downloaded."""
    version = CopyVersion.of(path)
    if version is None or version != synced.local_version:
        return False
    return version.size == 0 and synced.entry.size > 0
