"""Writes docs/flags.md and the types of the keywords from the flags themselves: `make docs`."""

import importlib
from pathlib import Path

from tfloop.cli import manual
from tfloop.corpus.settings import PrepareSettings
from tfloop.data.settings import DataSettings
from tfloop.experiment import settings
from tfloop.loop.config import TrainerConfig
from tfloop.settings import limits
from tfloop.settings.options import FlagType, Option, flag_types, options_of

ROOT = Path(__file__).parent.parent
COMMANDS = ("train", "prepare", "describe", "evaluate", "predict", "export", "compare", "find_lr")
INTRODUCTION = """\
# Flags

Each command is `python -m tfloop.NAME`, and `--help` shows what stands here. `make docs` writes
this page from the flags themselves. [Flagfiles](flagfiles.md) has the syntax and the exit statuses.

Flags of `train` that are marked ↻ may change when a run is resumed. The others are refused by name.
"""
LIMITS = f"""\
## Limits

A number beyond its limit is refused at once, with exit status 2. The tables above give the flags'
own limits, which hold for the keywords of the same names too. These hold besides:

| what | limit |
| --- | --- |
| Any other number but a seed | It must fit a 64-bit integer or a 32-bit float. \
NaN is refused. So is infinity, except for `--checkpoint_minutes`, `--worker_timeout` and \
`--min_delta`. |
| The sample rate that a recording or a record states | Up to {limits.HIGHEST_RATE:,} Hz. \
A higher one counts as damage. |
| Resampling | It may raise a rate up to {limits.MOST_UPSAMPLING:,} times, and lower it up to \
{limits.MOST_DOWNSAMPLING:,} times. |
| A window | It holds up to {limits.MOST_WINDOW_VALUES:,} values: its samples, or its frames \
times their bins. One that is far longer than every clip is refused too. |
"""
KEYWORDS_INTRODUCTION = '''\
"""The flags as typed keywords, so that an editor completes them and a type checker checks them.

`make docs` writes this file from the settings classes. docs/flags.md says what each one means.
"""

import os
from collections.abc import Callable, Iterable
from typing import TypedDict

StrPath = str | os.PathLike[str]
'''
# For each class: what takes these keywords, their settings, and the ones that it names itself.
KEYWORDS = {
    "TrainKeywords": ("Run.train", settings.TrainSettings, ["callbacks"]),
    "EvaluateKeywords": ("Run.evaluate", settings.EvaluateSettings, ["model_dir", "files"]),
    "PredictKeywords": ("Run.predict", settings.PredictSettings, ["model_dir", "files"]),
    "ExportKeywords": ("Run.export", settings.ExportSettings, ["model_dir", "output"]),
    "PrepareKeywords": ("prepare_data", PrepareSettings, []),
    "DataKeywords": ("TFRecords", DataSettings, []),
    "TrainerKeywords": ("Trainer", TrainerConfig, ["seed"]),
}
TAKE_A_FLAGFILE = ("EvaluateKeywords", "PredictKeywords", "ExportKeywords", "PrepareKeywords")
TAKE_NO_NONE = ("DataKeywords", "TrainerKeywords")
SPECIAL_TYPES = {
    ("TrainKeywords", "model"): "str | Callable[..., object]",
    ("TrainKeywords", "task"): "object",
    ("TrainKeywords", "teacher"): "object",
    ("TrainKeywords", "transforms"): "Iterable[object] | str",
    ("TrainKeywords", "ignore_label"): "str | float",
    ("DataKeywords", "ignore_label"): "str | float",
}


def settings_of(command: str) -> type:
    """Returns the dataclass of a command's flags."""
    return getattr(
        importlib.import_module(f"tfloop.{command}"), f"{command.title().replace('_', '')}Settings"
    )


def page() -> str:
    """Returns the text of docs/flags.md."""
    lines = [INTRODUCTION]
    train_options = options_of(settings_of("train"))
    for command in COMMANDS:
        lines.append(f"## {command}\n")
        if command == "find_lr":
            lines.append("It takes the flags of `train`, and these.\n")
        lines += ["| flag | meaning |", "| --- | --- |"]
        for name, usage, meaning in manual.entries(settings_of(command)):
            if command == "find_lr" and name in train_options:
                continue
            mark = " ↻" if command == "train" and train_options[name].free else ""
            lines.append(f"| `{usage}`{mark} | {meaning} |")
        lines.append("")
    return "\n".join([*lines, LIMITS])


def keywords_module() -> str:
    """Returns the text of tfloop/settings/keywords.py."""
    lines = [KEYWORDS_INTRODUCTION]
    for class_name, (user, settings_class, named) in KEYWORDS.items():
        lines += ["", f"class {class_name}(TypedDict, total=False):"]
        lines += [f'    """The keywords of `{user}`."""', ""]
        rules = options_of(settings_class)
        for name, flag_type in flag_types(settings_class).items():
            if name not in named:
                annotation = SPECIAL_TYPES.get((class_name, name))
                annotation = annotation or _annotation(rules[name], flag_type)
                # The functions that parse their keywords take None for any default.
                if class_name not in TAKE_NO_NONE or getattr(settings_class, name) is None:
                    annotation += " | None"
                lines.append(f"    {name}: {annotation}")
        if class_name in TAKE_A_FLAGFILE:
            lines.append("    flagfile: StrPath | None")
        lines.append("")
    return "\n".join(lines)


def _annotation(rule: Option, flag_type: FlagType) -> str:
    item = "StrPath" if rule.path else flag_type.item.__name__
    if not flag_type.is_list:
        return item
    if item == "str":  # Such a list may hold numbers, as of classes or their weights.
        item = "str | float"
    return f"Iterable[{item}] | {item}"


if __name__ == "__main__":
    (ROOT / "docs" / "flags.md").write_text(page(), encoding="utf-8")
    (ROOT / "tfloop" / "settings" / "keywords.py").write_text(keywords_module(), encoding="utf-8")
