"""Finds the object store's client for a URL. Each is made at its first use, and then cached."""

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
    """The client of the object store that serves a URL, and the URL's scheme, bucket and key."""

    store: Store
    address: Address


class _Provider(NamedTuple):
    """How to make the client for one URL scheme, such as s3://.

    Attributes:
        make_store: Makes the client from the retry timeout in seconds and fsspec's settings.
        protocols: The names under which fsspec keeps those settings. The later one wins.
        package: The package that implements the fsspec file system, such as "s3fs".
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
_DEFAULT_RETRY_TIMEOUT_SECONDS = 120.0

_stores: dict[tuple[object, ...], Store] = {}
_stores_lock = threading.Lock()


def connect(url: str) -> Connection:
    """Returns the object store's client for a URL, and the parsed URL. It makes no request.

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
    """Returns the cached client for the present settings, and makes it if there is none."""
    from fsspec.config import conf

    settings: dict[str, Any] = {}
    for protocol in provider.protocols:
        settings.update(conf.get(protocol, {}))
    variables = tuple(os.environ.get(name) for name in _WATCHED_VARIABLES)
    # With the process id, because a forked child cannot use its parent's connections.
    key = (provider, os.getpid(), repr(settings), variables)
    with _stores_lock:
        if key not in _stores:
            _stores[key] = provider.make_store(_retry_timeout(), settings)
        return _stores[key]


def _retry_timeout() -> float:
    """Returns the seconds for which a failing request is retried, from TFLOOP_STORE_TIMEOUT."""
    text = os.environ.get("TFLOOP_STORE_TIMEOUT")
    if not text:
        return _DEFAULT_RETRY_TIMEOUT_SECONDS
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if math.isnan(seconds) or seconds < 0:
        raise InputError(f"TFLOOP_STORE_TIMEOUT must be a number of seconds, not {text!r}.")
    return seconds
