"""Checks and converts the keywords of `TFRecords`."""

import os
from typing import Any

from tfloop.data.settings import DataSettings, ReadSettings, SchemaSettings, snr_range
from tfloop.errors import did_you_mean
from tfloop.settings import options
from tfloop.settings.keywords import DataKeywords


def checked(keywords: DataKeywords, *, with_parse: bool) -> dict[str, Any]:
    """Converts the keywords of `TFRecords` to their flags' types. Unknown ones raise TypeError."""
    allowed = options.options_of(ReadSettings if with_parse else DataSettings)
    converted = {}
    for name, value in keywords.items():
        if name not in allowed:
            reason = " together with parse" if with_parse else ""
            raise TypeError(f"TFRecords takes no {name!r}{reason}.{did_you_mean(name, allowed)}")
        converted[name] = _as_flag_value(name, value)
    return converted


def _as_flag_value(name: str, value: Any) -> Any:
    """Returns a keyword's value in the type that the flag of this name has."""
    if name == "ignore_label" and value is not None:
        return str(value)
    if name == "noise_snr_db":
        return snr_range(value, name)
    takes_a_list = getattr(DataSettings, name) == ()
    if not takes_a_list:
        return value
    if name in ("noise_files", "room_files") and isinstance(value, str) and value:
        return tuple(value.split(","))  # `paths.expand` rejoins a name that has a comma.
    is_one_item = isinstance(value, str | int | os.PathLike)
    items = [value] if is_one_item else list(value or ())
    if name == "feature_shape":
        return tuple(items)
    return tuple(str(item) for item in items)


def schema_overrides(keywords: dict[str, Any], training_keywords: dict[str, Any]) -> dict[str, Any]:
    """Returns the `keywords` that set a schema option, such as audio_key, unlike training's did."""
    about_schema = options.options_of(SchemaSettings).keys() - options.options_of(ReadSettings)
    overrides = {}
    for name in about_schema & keywords.keys():
        if name not in training_keywords or keywords[name] != training_keywords[name]:
            overrides[name] = keywords[name]
    return overrides
