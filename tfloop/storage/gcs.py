"""Google Cloud Storage, through gcsfs."""

import logging
import os
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any

from tfloop.errors import InputError, Interrupted
from tfloop.storage.failures import Missing, Refused, Transient
from tfloop.storage.stores import PART_BYTES, Entry, Store
from tfloop.storage.urls import Address


class Gcs(Store):
    """The client for Google Cloud Storage, which serves gs:// URLs.

    gcsfs's own retries cannot be turned off. Every call has a time limit, which cuts them short.
    """

    def __init__(self, patience: float, settings: Mapping[str, Any]) -> None:
        """Makes the client. `settings` are those of fsspec's configuration."""
        from gcsfs.core import GCSFileSystem

        super().__init__(patience)
        token = settings.get("token") or _credentials_file()
        # gcsfs logs a traceback for each failure.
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

    def get(self, address: Address, start: int, stop: int | None) -> bytes:
        expected_size = PART_BYTES if stop is None else stop - start
        limit = self.time_limit(expected_size)
        return self.request(
            address, self.client.cat_file, str(address), start=start, end=stop, timeout=limit
        )

    def head(self, address: Address) -> Entry:
        info = self.request(address, self.client.info, str(address), timeout=self.time_limit(0))
        if info["type"] != "file":
            raise _missing(address)
        return _entry_from(info)

    def list_entries(self, prefix: Address, *, deep: bool) -> list[Entry]:
        folder, _, start_of_name = prefix.key.rpartition("/")
        list_folder = self.client.find if deep else self.client.ls
        try:
            listing = self.request(
                prefix,
                list_folder,
                f"{prefix.bucket}/{folder}",
                prefix=start_of_name,
                detail=True,
                timeout=self.time_limit(PART_BYTES),
            )
        except Missing:
            return []
        if deep:
            listing = listing.values()  # `find` gives a dict by name, and `ls` a list.
        entries = [_entry_from(info) for info in listing]
        return [entry for entry in entries if entry.url.startswith(str(prefix))]

    def put_in_parts(self, address: Address, path: Path, size: int) -> None:
        self.request(
            address,
            self.client.put_file,
            str(path),
            str(address),
            chunksize=PART_BYTES,
            timeout=self.time_limit(size),
        )

    def translate_error(self, address: Address, error: Exception) -> Exception:
        from google.auth.exceptions import RefreshError

        status = getattr(error, "code", None)
        if isinstance(error, FileNotFoundError):
            return _missing(address)
        if isinstance(error, FileExistsError) or status == HTTPStatus.PRECONDITION_FAILED:
            return FileExistsError(str(address))
        if status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return EOFError(str(address))
        has_expired = isinstance(error, RefreshError) and not error.retryable
        is_denied = status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        if has_expired or is_denied or str(error).startswith("Forbidden"):
            return Refused(
                f"The store refused access to {address}. Check that the Google credentials are "
                "current, and that they have the rights to this bucket."
            )
        if isinstance(error, ValueError) or status == HTTPStatus.BAD_REQUEST:
            return InputError(f"The store rejected a request for {address}. Check the URL.")
        if status:
            return Transient(f"HTTP {status}", answered=True)
        return Transient(type(error).__name__, answered=False)


def _missing(address: Address) -> Missing:
    return Missing(f"Cannot read {address}: there is no such object or bucket. Check the URL.")


def _entry_from(info: Mapping[str, Any]) -> Entry:
    """Turns gcsfs's description of an object or a folder into an entry."""
    url = f"gs://{info['name']}"
    if info["type"] != "file":
        return Entry.of_folder(url.rstrip("/") + "/")
    return Entry(url, info["size"], version=str(info.get("generation")))


def _credentials_file() -> str:
    """Returns the path of the user's Google credentials, or raises if there is no such file.

    If gcsfs looked for them itself, it would contact the metadata server without being told to.
    """
    gcloud_folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    default = os.path.join(gcloud_folder, "application_default_credentials.json")
    path = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or default
    if not os.path.isfile(path):
        raise InputError(
            "There are no credentials for gs://. Run `gcloud auth application-default login`, or "
            "set GOOGLE_APPLICATION_CREDENTIALS to a key file; FSSPEC_GS_TOKEN=cloud to use this "
            "machine's account; or FSSPEC_GS_TOKEN=anon for a public bucket."
        )
    return path
