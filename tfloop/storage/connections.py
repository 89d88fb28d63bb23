"""Finds the store for a URL. Each store is made at its first use, and then kept."""

import math
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tfloop.errors import InputError, Interrupted, one_line
from tfloop.storage.gcs import Gcs
from tfloop.storage.s3 import S3
from tfloop.storage.stores import Store
from tfloop.storage.urls import Address, parse_url


class Connection(NamedTuple):
    """The store that serves a URL, and the URL's parts."""

    store: Store
    address: Address


class _Provider(NamedTuple):
    """What the URLs of one scheme need.

    Attributes:
        make_store: Takes the patience in seconds, and the settings from fsspec's configuration.
        protocols: The names under which fsspec keeps those settings. The later one wins.
        package: The package that has the file system.
        extra: The extra of tfloop that installs it.
    """

    make_store: Callable[[float, Mapping[str, Any]], Store]
    protocols: tuple[str, ...]
    package: str
    extra: str


_PROVIDERS = {
    "s3": _Provider(S3, protocols=("s3a", "s3"), package="s3fs", extra="s3"),
    "gs": _Provider(Gcs, protocols=("gs", "gcs"), package="gcsfs", extra="gcs"),
}
# A long-lived program that changes one of these gets a new store.
_WATCHED_VARIABLES = (
    "AWS_ENDPOINT_URL",
    "AWS_PROFILE",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_EC2_METADATA_DISABLED",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "TFLOOP_STORE_TIMEOUT",
)
_DEFAULT_PATIENCE_SECONDS = 120.0

_stores: dict[tuple[object, ...], Store] = {}
_stores_lock = threading.Lock()


def connect(url: str) -> Connection:
    """Returns the store for a URL, and the URL's parts. It asks nothing of the bucket.

    Raises:
        InputError: If the URL is bad, an extra is not installed, or the settings are wrong.
    """
    address = parse_url(url)
    provider = _PROVIDERS[address.scheme]
    try:
        return Connection(_store_of(provider), address)
    except ImportError as error:
        raise InputError(
            f"{url} needs the package {provider.package} ({error}). Install tfloop's "
            f"'{provider.extra}' extra: pip install '.[{provider.extra}]' in its checkout."
        ) from error
    except (InputError, Interrupted):
        raise
    except Exception as error:  # Such as a profile that is not there.
        raise InputError(f"Cannot reach {url} with these settings: {one_line(error)}") from None


def _store_of(provider: _Provider) -> Store:
    """Returns this process's store for the present settings, and makes it if there is none."""
    from fsspec.config import conf

    settings: dict[str, Any] = {}
    for protocol in provider.protocols:
        settings.update(conf.get(protocol, {}))
    variables = tuple(os.environ.get(name) for name in _WATCHED_VARIABLES)
    # With the process id, because a forked child cannot use its parent's connections.
    key = (provider, os.getpid(), repr(settings), variables)
    with _stores_lock:
        if key not in _stores:
            _stores[key] = provider.make_store(_patience(), settings)
        return _stores[key]


def _patience() -> float:
    """Returns the seconds for which a failing request is repeated, from TFLOOP_STORE_TIMEOUT."""
    text = os.environ.get("TFLOOP_STORE_TIMEOUT")
    if not text:
        return _DEFAULT_PATIENCE_SECONDS
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if math.isnan(seconds) or seconds < 0:
        raise InputError(f"TFLOOP_STORE_TIMEOUT must be a number of seconds, not {text!r}.")
    return seconds
