"""The files of a model in Hugging Face's layout: in a folder, or downloaded when first needed."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tfloop.errors import InputError, log, one_line
from tfloop.util import lazy

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


class ModelFiles:
    """Reads JSON and safetensors, and nothing else.

    Attributes:
        revision: For a name on the hub, the commit that all files are taken from.
    """

    def __init__(self, name: str, on_hub: bool, revision: str | None) -> None:
        self.name, self._on_hub, self.revision = name, on_hub, revision
        if not (path := self._find("config.json")):
            raise InputError(
                f"{name} has neither config.json nor saved_model.pb, so tfloop cannot read it."
            )
        # The hub's cache has a folder for each commit.
        self.revision = path.parent.name if on_hub else None

    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        try:
            content = json.loads(path.read_bytes()) if (path := self._find(name)) else {}
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {name} of {self.name}: {error}.") from error
        if not isinstance(content, dict):
            raise InputError(f"{name} of {self.name} is not a JSON object.")
        return content

    @functools.cached_property
    def tensors(self) -> dict[str, str]:
        """Each tensor's name, with the file that holds it."""
        if self._find(_WEIGHTS):
            return dict.fromkeys(self._read(_WEIGHTS, lambda file: file.keys()), _WEIGHTS)
        if shards := self.json(_INDEX).get("weight_map"):
            return shards
        raise InputError(
            f"{self.name} has no {_WEIGHTS}. Other formats can run code when they are read; the "
            "transformers library converts them, with from_pretrained and save_pretrained."
        )

    def tensor(self, name: str) -> np.ndarray:
        return self._read(self.tensors[name], lambda file: file.get_tensor(name)).astype(np.float32)

    def _read(self, name: str, take: Callable[[Any], Any]) -> Any:
        library = lazy.require("safetensors", extra="pretrained", purpose="A pretrained model")
        if not (path := self._find(name)):
            raise InputError(f"{self.name} lacks {name}, which its index names.")
        try:
            with library.safe_open(path, "np") as file:
                return take(file)
        except (OSError, library.SafetensorError) as error:
            raise InputError(f"{path} is damaged or cut short: {one_line(error)}") from error

    def _find(self, name: str) -> Path | None:
        if not self._on_hub:
            return path if (path := Path(self.name, name)).is_file() else None
        hub = lazy.require("huggingface_hub", extra="pretrained", purpose="A Hugging Face name")
        known = self.revision and hub.try_to_load_from_cache(
            self.name, name, revision=self.revision
        )
        if name.endswith(".safetensors") and not known:
            log.info(f"Downloading {name} of {self.name}.")
        try:
            return Path(hub.hf_hub_download(self.name, name, revision=self.revision))
        except Exception as error:  # Its network errors change with its HTTP library.
            offline = isinstance(error, hub.errors.LocalEntryNotFoundError)
            if isinstance(error, hub.errors.EntryNotFoundError) and not offline:
                return None
            cause = one_line(error.__cause__ if offline and error.__cause__ else error)[:300]
            raise InputError(
                f"{self.name} is no local path, and Hugging Face did not give its {name}. Check "
                f"the name and the connection, or copy the model into a folder. The cause: {cause}"
            ) from error
