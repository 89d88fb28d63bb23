"""What holds for the project as a whole: its public surface, its layers and its docs."""

import ast
import dataclasses
import functools
import graphlib
import importlib
import inspect
import re
import runpy
import subprocess
import sys
from importlib import metadata

import numpy as np
import pytest
import support
from support import ROOT

import tfloop

FLAGS = runpy.run_path(str(ROOT / "docs" / "write_flags.py"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LAYERS = [
    set(FLAGS["COMMANDS"]),
    {"cli"},
    {"experiment"},
    {"callbacks", "schedules"},
    {"report"},
    {"analysis"},
    {"corpus"},
    {"audio"},
    {"loop"},
    {"tasks"},
    {"data"},
    {"audio_files", "tracking"},
    {"run_dir"},
    {"metrics"},
    {"keras_internals", "cluster"},
    {"settings"},
    {"storage"},
    {"util"},
    {"errors", "label_kinds"},
]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in (ROOT / "tfloop").rglob("*.py")
}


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


def test_public_functions_describe_their_arguments():
    """Methods that users or Keras override are described in the base class."""
    undescribed = []
    for line in surface():
        path, call, _ = line.partition("(")
        if not call or "--" in line:
            continue
        *owner, name = path.split(".")[1:]
        holder = functools.reduce(getattr, owner, tfloop)
        function = getattr(holder, name)
        text = inspect.getdoc(holder if name == "__init__" else function) or ""
        hook = (
            inspect.isclass(holder)
            and name != "__init__"
            and holder not in (tfloop.Run, tfloop.Trainer)
        )
        wanted = [] if hook else set(inspect.signature(function).parameters) - {"self", "keywords"}
        if not (text or hook) or any(
            not re.search(rf"\b{argument}\b", text) for argument in wanted
        ):
            undescribed.append(path)
    assert not undescribed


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


def test_no_import_cycle():
    """Imports inside functions and those for type checkers count too."""
    graph = {name: set() for name in MODULES}
    for name, tree in MODULES.items():
        for node in ast.walk(tree) if name != "tfloop" else ():
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                module = getattr(node, "module", "")
                whole = f"{module}.{alias.name}".strip(".")
                graph[name] |= {whole if whole in MODULES else module} & MODULES.keys()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def private_names(tree):
    """Those that a module defines, and those that it mentions in any way."""
    defined, mentioned = set(), set()
    for node in ast.walk(tree):
        name = next(
            (getattr(node, a) for a in ("attr", "id", "name", "arg", "value") if hasattr(node, a)),
            "",
        )
        if isinstance(name, str) and re.fullmatch(r"_[A-Za-z]\w*", name):
            read = isinstance(node, ast.alias | ast.Constant) or isinstance(
                getattr(node, "ctx", None), ast.Load
            )
            foreign = isinstance(node, ast.Attribute) and getattr(node.value, "id", "") != "self"
            (mentioned if read or foreign else defined).add(name)
    return defined, mentioned


def test_no_module_uses_anothers_private_names():
    names = {module: private_names(tree) for module, tree in MODULES.items()}
    ours = set().union(*(defined for defined, _ in names.values()))
    # Library names that a class of ours happens to have as well, and the ends of some names.
    ours -= {"_metrics", "_inputs", "_var_key", "_seed", "_column", "_tokens"}
    borrowed = {
        module: (mentioned - defined) & ours for module, (defined, mentioned) in names.items()
    }
    assert {module: found for module, found in borrowed.items() if found} == {}

    classes = [
        c
        for module in MODULES
        for c in vars(importlib.import_module(module)).values()
        if inspect.isclass(c)
    ]
    for cls in classes:
        bases = [b for b in cls.__mro__ if b.__module__ in MODULES.keys() - {cls.__module__}]
        overridden = {name for base in bases for name in vars(base) if name in vars(cls)}
        assert not [name for name in overridden if re.fullmatch(r"_(?!abc)[a-z]\w*", name)], cls


def test_no_statement_assigns_several_values():
    packed = [
        f"{module}:{node.lineno}"
        for module, tree in MODULES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign)
        and isinstance(node.targets[0], ast.Tuple)
        and isinstance(node.value, ast.Tuple | ast.GeneratorExp)
    ]
    assert not packed


def test_the_modules_that_the_architecture_names_exist():
    paths = [f"/{path.relative_to(ROOT)}" for path in (ROOT / "tfloop").rglob("*")]
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs" / "architecture.md").read_text())
    assert len(named) > 50
    missing = [name for name in named if not any(p.endswith(f"/{name.rstrip('/')}") for p in paths)]
    assert not missing


def test_the_flag_reference_is_current():
    assert (ROOT / "docs" / "flags.md").read_text() == FLAGS["page"](), "run `make docs`"


def test_the_types_of_the_keywords_are_current():
    written = (ROOT / "tfloop" / "settings" / "keywords.py").read_text()
    assert written == FLAGS["keywords_module"](), "run `make docs`"


def page_case(page):
    slow = page.name in ("porting.md", "tutorial.md")
    return pytest.param(page, id=page.name, marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize("page", [page_case(page) for page in PAGES])
def test_a_pages_code_runs_and_its_links_and_commands_exist(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    support.tone_records("shards/a.tfrecord", 30)
    for i, folder in enumerate(["sounds/dog", "sounds/rain"] * 5 + ["new_sounds"]):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        samples = support.tone(i % 2, 800, np.random.default_rng(i))
        (tmp_path / folder / f"{i}.wav").write_bytes(support.wav_bytes(samples))
    text = page.read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    if "MirroredStrategy(" in code:  # TensorFlow lets a process have these in one size only.
        two_devices = "import tfloop; tfloop.make_strategy(cpu_replicas=2)\n"
        if page.name == "porting.md" and metadata.version("keras").startswith("3.9."):
            pytest.skip("the hand-written loop fails in that Keras's own optimizer on two replicas")
        subprocess.run([sys.executable, "-c", two_devices + code], check=True)
    elif page.name == "architecture.md":  # Its examples add to tfloop's own tables.
        subprocess.run([sys.executable, "-c", code], check=True)
    else:
        exec(code, {})
    for link in re.findall(r"\]\(([^)#:=]+)[)#]", text):
        assert (page.parent / link).exists(), link
    for command, rest in re.findall(r"python -m tfloop\.([a-z_]+)(.*)", text.replace("\\\n", "")):
        importlib.import_module(f"tfloop.{command}")
        known = {field.name for field in dataclasses.fields(FLAGS["settings_of"](command))}
        assert set(re.findall(r"--(\w+)", rest)) <= {*known, "flagfile", "help"}
