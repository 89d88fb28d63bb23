"""One client for each kind of store, made at first use."""

import math
import os
import threading

from tfloop.errors import InputError, Interrupted, one_line
from tfloop.storage.gcs import Gcs
from tfloop.storage.s3 import S3
from tfloop.storage.stores import Store
from tfloop.storage.urls import Address, address

# A long-lived program that changes one of these gets a new client.
_ENVIRONMENT = (
    *("AWS_ENDPOINT_URL", "AWS_PROFILE", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    *("AWS_EC2_METADATA_DISABLED", "GOOGLE_APPLICATION_CREDENTIALS", "TFLOOP_STORE_TIMEOUT"),
)
_stores: dict[tuple[object, ...], Store] = {}
_connecting = threading.Lock()


def connect(url: str) -> tuple[Store, Address]:
    at = address(url)
    try:
        from fsspec.config import conf

        names = ("s3a", "s3") if at.scheme == "s3" else ("gs", "gcs")
        settings = {key: value for name in names for key, value in conf.get(name, {}).items()}
        key = (at.scheme, os.getpid(), repr(settings), *map(os.environ.get, _ENVIRONMENT))
        with _connecting:
            if key not in _stores:
                _stores[key] = (S3 if at.scheme == "s3" else Gcs)(_patience(), settings)
            return _stores[key], at
    except ImportError as error:
        package, extra = ("s3fs", "s3") if at.scheme == "s3" else ("gcsfs", "gcs")
        raise InputError(
            f"{url} needs the package {package} ({error}). Install tfloop's '{extra}' extra: "
            f"pip install '.[{extra}]' in its checkout."
        ) from error
    except (InputError, Interrupted):
        raise
    except Exception as error:  # Such as a profile that is not there.
        raise InputError(f"Cannot reach {url} with these settings: {one_line(error)}") from None


def _patience() -> float:
    given = os.environ.get("TFLOOP_STORE_TIMEOUT") or "120"
    try:
        seconds = float(given)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise InputError(f"TFLOOP_STORE_TIMEOUT must be a number of seconds, not {given!r}.")
    return seconds
