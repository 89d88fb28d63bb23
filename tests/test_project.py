"""What holds for the project as a whole: its public surface, its layers and its docs."""

import ast
import dataclasses
import importlib
import inspect
import re
import runpy

import pytest
import support
from support import ROOT

import tfloop

FLAGS = runpy.run_path(str(ROOT / "docs" / "write_flags.py"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LAYERS = [
    *(
        set(FLAGS["COMMANDS"]),
        {"jobs"},
        {"cli"},
        {"callbacks", "schedules"},
        {"report"},
        {"corpus"},
    ),
    *({"audio"}, {"loop"}, {"data"}, {"tracking"}, {"run"}, {"metrics"}, {"cluster"}),
    *(
        {"flagfile", "options", "startup", "lazy"},
        {"backend", "text", "cores", "progress"},
        {"errors"},
    ),
]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def surface():
    modules = [tfloop]
    for module in modules:
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.ismodule(thing):
                modules.append(thing)
            elif not inspect.isclass(thing):
                yield path + signature(thing)
            else:
                yield path
                ours = [
                    base for base in reversed(thing.__mro__) if base.__module__.startswith("tfloop")
                ]
                members = dict.fromkeys(k for base in ours for k in inspect.get_annotations(base))
                members.update({k: v for base in ours for k, v in vars(base).items()})
                for key, member in members.items():
                    if key == "__init__" or not key.startswith("_"):
                        yield f"{path}.{key}" + (signature(member) if callable(member) else "")
    for command in FLAGS["COMMANDS"]:
        for field in dataclasses.fields(FLAGS["settings_of"](command)):
            choices = field.metadata["option"].choices
            yield f"{command} --{field.name}={field.default!r}" + f" {'|'.join(choices)}" * bool(
                choices
            )


def test_the_public_surface_is_the_listed_one():
    """A line that goes or changes breaks users' programs. A new one is a promise: list it."""
    assert sorted(surface()) == (ROOT / "tests" / "surface.txt").read_text().splitlines()


def test_imports_point_one_way():
    depth = {name: level for level, names in enumerate(LAYERS) for name in names}
    for path in (ROOT / "tfloop").rglob("*.py"):
        own = path.relative_to(ROOT / "tfloop").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())) if own != "__init__" else ():
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    root, *inside = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(
                        "."
                    )
                    if root == "tfloop" and inside[0] != own:
                        assert depth[inside[0]] > depth[own], f"{path} imports {inside[0]}"


def test_the_flag_reference_is_current():
    assert (ROOT / "docs" / "flags.md").read_text() == FLAGS["page"](), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_its_links_and_commands_exist(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    support.tone_records("shards/a.tfrecord", 30)
    text, names = page.read_text(), {}
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(code, names)
    for link in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / link).exists(), link
    for command, rest in re.findall(r"python -m tfloop\.([a-z]+)(.*)", text.replace("\\\n", "")):
        importlib.import_module(f"tfloop.{command}")
        known = {field.name for field in dataclasses.fields(FLAGS["settings_of"](command))}
        assert set(re.findall(r"--(\w+)", rest)) <= {*known, "flagfile", "help"}
