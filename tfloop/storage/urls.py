"""Tells URLs from paths, takes them apart, and refuses those that tfloop cannot use."""

import os
import re
from typing import NamedTuple

from tfloop.errors import InputError

StrPath = str | os.PathLike[str]

_BUCKET_NAME = re.compile(r"[\w.-]+", re.ASCII)
_SECRET_IN_QUERY = re.compile(
    r"[?&][\w-]*(signature|credential|token|key|keyid|secret)=", re.IGNORECASE
)


class Address(NamedTuple):
    """The parts of the URL `scheme://bucket/key`. `str` joins them again."""

    scheme: str
    bucket: str
    key: str

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}"


def is_url(path: StrPath) -> bool:
    """Tells whether `path` is written as a URL, of any scheme."""
    return "://" in str(path)


def absolute(path: StrPath) -> str:
    """Returns a local path made absolute, or a URL unchanged. A bad URL raises InputError."""
    text = checked(path)
    if is_url(text):
        return text
    return os.path.abspath(text)


def checked(path: StrPath) -> str:
    """Returns a path or URL as a string, or raises InputError for a URL that cannot be used."""
    text = os.fspath(path)
    if is_url(text):
        parse_url(text)
    elif text.startswith(("s3:/", "gs:/")):
        raise InputError(
            f"A path begins with {text[:4]}, like a URL that has lost a slash. Give URLs as "
            "strings, since pathlib drops it."
        )
    return text


def names_folder(path: StrPath) -> bool:
    """Tells whether `path` can only mean a folder, so that no file can be written under it.

    That holds for a local folder that exists, and for a URL that ends with its bucket or with a
    slash. Any other URL can name an object, even if a folder of that name exists too.
    """
    if not is_url(checked(path)):
        return os.path.isdir(path)
    key = parse_url(str(path)).key
    return not key or key.endswith("/")


def parse_url(url: str) -> Address:
    """Splits a URL into its scheme, bucket and key.

    Raises:
        InputError: If it holds credentials, has a scheme other than s3 and gs, or names no bucket.
    """
    scheme, _, location = url.partition("://")
    bucket, _, key = location.partition("/")
    # A password may hold a slash, which leaves its colon in `bucket` and the @ after it in `key`.
    has_login = "@" in bucket or (":" in bucket and "@" in key)
    if has_login or _SECRET_IN_QUERY.search(location):
        raise InputError(
            f"A URL ({scheme}://...) holds credentials, which tfloop would store with the run. "
            "Take them out, and give them in the environment; see docs/storage.md."
        )
    if scheme not in ("s3", "gs"):
        without_query = url.partition("?")[0]
        raise InputError(
            f"Cannot use {without_query}: tfloop takes paths, and URLs that begin with "
            "s3:// or gs://. Mount that storage, or copy the files."
        )
    if not _BUCKET_NAME.fullmatch(bucket):
        raise InputError(f"{url} names no bucket. Write it as {scheme}://BUCKET/PATH.")
    return Address(scheme, bucket, key)
