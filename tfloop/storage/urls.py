"""What a URL of a bucket is made of."""

import os
import re
from typing import NamedTuple

from tfloop.errors import InputError

StrPath = str | os.PathLike[str]


class Address(NamedTuple):
    scheme: str
    bucket: str
    key: str

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}"


def is_url(path: StrPath) -> bool:
    return "://" in str(path)


def absolute(path: StrPath) -> str:
    """A name that holds in any working directory. A URL is checked, and stays as it is."""
    text = checked(path)
    return text if is_url(text) else os.path.abspath(text)


def checked(path: StrPath) -> str:
    """A path or a URL as text. Refuses a URL that cannot be used."""
    text = os.fspath(path)
    if is_url(text):
        address(text)
    elif text.startswith(("s3:/", "gs:/")):
        raise InputError(
            f"A path begins with {text[:4]}, like a URL that has lost a slash. Give URLs as "
            "strings, since pathlib drops it."
        )
    return text


def names_folder(path: StrPath) -> bool:
    """Whether no file can have this name. An object may have a folder's, but for its slash."""
    if is_url(checked(path)):
        return not address(str(path)).key.rpartition("/")[2]
    return os.path.isdir(path)


def address(url: str) -> Address:
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    # A secret may hold a slash, so the colon before it counts as much as the @ after it.
    signed = re.search(r"[?&][\w-]*(signature|credential|token|key|keyid|secret)=", rest, re.I)
    if signed or "@" in bucket or (":" in bucket and "@" in key):
        raise InputError(
            f"A URL ({scheme}://...) holds credentials, which tfloop would store with the run. "
            "Take them out, and give them in the environment; see docs/storage.md."
        )
    if scheme not in ("s3", "gs"):
        raise InputError(
            f"Cannot use {url.partition('?')[0]}: tfloop takes paths, and URLs that begin with "
            "s3:// or gs://. Mount that storage, or copy the files."
        )
    if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII):
        raise InputError(f"{url} names no bucket. Write it as {scheme}://BUCKET/PATH.")
    return Address(scheme, bucket, key)
