"""Google Cloud Storage, through gcsfs."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfloop.errors import InputError, Interrupted
from tfloop.storage.failures import Missing, Refused, Transient
from tfloop.storage.stores import PART, Entry, Store
from tfloop.storage.urls import Address


class Gcs(Store):
    def __init__(self, patience: float, settings: Mapping[str, Any]) -> None:
        from gcsfs.core import GCSFileSystem

        super().__init__(patience)
        token = settings.get("token") or _credentials_file()
        # gcsfs logs a traceback for each failure, and its own retries cannot be turned off.
        # The time limit of each call cuts them short.
        logging.getLogger("gcsfs").setLevel(logging.CRITICAL)
        try:
            self.client = GCSFileSystem(
                token=token, skip_instance_cache=True, use_listings_cache=False
            )
        except Interrupted:
            raise
        except Exception as error:
            raise InputError(
                f"The credentials for gs:// cannot be used ({type(error).__name__}). Renew them "
                "with `gcloud auth application-default login`, or give another key file."
            ) from None

    def get(self, at: Address, start: int, stop: int | None) -> bytes:
        limit = self.time_for(PART if stop is None else stop - start)
        return self.request(at, self.client.cat_file, str(at), start=start, end=stop, timeout=limit)

    def head(self, at: Address) -> Entry:
        found = self.request(at, self.client.info, str(at), timeout=self.time_for(0))
        if found["type"] != "file":
            raise self.explain(at, FileNotFoundError())
        return _entry(found)

    def listed(self, prefix: Address, deep: bool) -> list[Entry]:
        folder, _, start = prefix.key.rpartition("/")
        call = self.client.find if deep else self.client.ls
        try:
            found = self.request(
                prefix,
                call,
                f"{prefix.bucket}/{folder}",
                prefix=start,
                detail=True,
                timeout=self.time_for(PART),
            )
        except Missing:
            return []
        entries = map(_entry, found.values() if deep else found)
        return [entry for entry in entries if entry.url.startswith(str(prefix))]

    def put(self, at: Address, content: bytes, mode: str) -> None:
        limit = self.time_for(len(content))
        self.request(at, self.client.pipe_file, str(at), content, mode=mode, timeout=limit)

    def put_in_parts(self, at: Address, path: Path, size: int) -> None:
        limit = self.time_for(size)
        self.request(at, self.client.put_file, str(path), str(at), chunksize=PART, timeout=limit)

    def delete(self, at: Address) -> None:
        self.request(at, self.client.rm_file, str(at), timeout=self.time_for(0))

    def explain(self, at: Address, error: Exception) -> Exception:
        from google.auth.exceptions import RefreshError

        status = getattr(error, "code", None)
        if isinstance(error, FileNotFoundError):
            return Missing(f"Cannot read {at}: there is no such object or bucket. Check the URL.")
        if isinstance(error, FileExistsError) or status == 412:
            return FileExistsError(str(at))
        if status == 416:
            return EOFError(str(at))
        expired = isinstance(error, RefreshError) and not error.retryable
        if expired or status in (401, 403) or str(error).startswith("Forbidden"):
            return Refused(
                f"The store refused access to {at}. Check that the Google credentials are "
                "current, and that they have the rights to this bucket."
            )
        if isinstance(error, ValueError) or status == 400:
            return InputError(f"The store rejected a request for {at}. Check the URL.")
        said = f"HTTP {status}" if status else type(error).__name__
        return Transient(said, answered=bool(status))


def _entry(found: Mapping[str, Any]) -> Entry:
    if found["type"] != "file":
        return Entry(f"gs://{found['name'].rstrip('/')}/", 0, "")
    return Entry(f"gs://{found['name']}", found["size"], str(found.get("generation")))


def _credentials_file() -> str:
    """Left to itself, gcsfs would go on to ask a host that the user did not name."""
    gcloud = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    default = os.path.join(gcloud, "application_default_credentials.json")
    path = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or default
    if not os.path.isfile(path):
        raise InputError(
            "There are no credentials for gs://. Run `gcloud auth application-default login`, or "
            "set GOOGLE_APPLICATION_CREDENTIALS to a key file; FSSPEC_GS_TOKEN=cloud to use this "
            "machine's account; or FSSPEC_GS_TOKEN=anon for a public bucket."
        )
    return path
