"""Writes docs/flags.md from the commands' own flags: `make docs`."""

import importlib
from pathlib import Path

from tfloop.cli import manual

COMMANDS = ("train", "prepare", "describe", "evaluate", "predict", "export", "compare", "find_lr")
INTRODUCTION = """\
# Flags

Each command is `python -m tfloop.NAME`, and `--help` shows what stands here. `make docs` writes
this page from the flags themselves. [Flagfiles](flagfiles.md) has the syntax and the exit statuses.

Flags of `train` that are marked ↻ may change when a run is resumed. The others are refused by name.
"""


def settings_of(command: str) -> type:
    return getattr(
        importlib.import_module(f"tfloop.{command}"), f"{command.title().replace('_', '')}Settings"
    )


def page() -> str:
    lines = [INTRODUCTION]
    for command in COMMANDS:
        kind = settings_of(command)
        shared = manual.options_of(settings_of("train")) if command == "find_lr" else {}
        remark = ["It takes the flags of `train`, and these.\n"] * bool(shared)
        lines += [f"## {command}\n", *remark, "| flag | meaning |", "| --- | --- |"]
        for name, usage, text in manual.entries(kind):
            free = command == "train" and manual.options_of(kind)[name].free
            if name not in shared:
                lines.append(f"| `{usage}`{' ↻' * free} | {text} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("flags.md").write_text(page(), encoding="utf-8")
