"""Where TensorFlow's own Placer would put the compiled blocks on a machine with GPUs."""

import ctypes
import os
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
import support
import tensorflow as tf
from google.protobuf import text_format

HERE = Path(__file__).parents[1] / "placement"
SCENARIOS = list(runpy.run_path(str(HERE / "scenarios.py"))["SCENARIOS"])
ANSWER = ctypes.CFUNCTYPE(None, ctypes.c_bool, ctypes.c_void_p, ctypes.c_size_t)

pytestmark = [
    pytest.mark.placement,
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("g++"), reason="needs g++, to call TensorFlow's Placer"),
    pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="TensorFlow has no GPU kernels"),
]


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    library = tmp_path_factory.mktemp("placer") / "placer.so"
    flags = [*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags()]
    build = ["g++", "-w", "-DNDEBUG", "-fPIC", "-shared", HERE / "placer.cc", "-o", library]
    subprocess.run([*build, *flags], check=True)

    def placed(graph):
        data, answers = graph.SerializeToString(), []
        answer = ANSWER(lambda ok, start, size: answers.extend([ok, ctypes.string_at(start, size)]))
        ctypes.CDLL(library).place(data, ctypes.c_size_t(len(data)), 2, answer)
        assert answers[0], answers[1]
        return tf.compat.v1.GraphDef.FromString(answers[1])

    return placed


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    env = {**os.environ, "TF_CPP_VMODULE": "placer=3", "TF_CPP_MIN_LOG_LEVEL": "0"}
    support.python(HERE / "scenarios.py", "control", *SCENARIOS, cwd=folder, env=env)
    yield folder
    shutil.rmtree(folder)


def blocks(folder, names="block|validate|predict"):
    """The graphs of some functions, as they went into the Placer."""
    for path in folder.glob("*placer_input*"):
        if kind := re.search(rf"inference__({names})_\d", path.name):
            text = re.sub(r"CPU:([12])", lambda m: f"GPU:{int(m[1]) - 1}", path.read_text())
            graph = text_format.Parse(text, tf.compat.v1.GraphDef())
            declare_xla_functions(graph)
            yield kind[1], graph


def declare_xla_functions(graph):
    """The dump leaves them out. They run whole on one device, so no body is needed."""
    calls = {n.attr["f"].func.name: n for n in graph.node if n.op.endswith("PartitionedCall")}
    for name in calls.keys() - {function.signature.name for function in graph.library.function}:
        inputs, outputs = (
            [
                {"name": f"{side}{i}", "type": t}
                for i, t in enumerate(calls[name].attr[key].list.type)
            ]
            for side, key in (("a", "Tin"), ("r", "Tout"))
        )
        graph.library.function.add(
            signature={"name": name, "input_arg": inputs, "output_arg": outputs}
        )


def memory(node, side, slot):
    on_host = "CPU" in node.device or slot in node.attr[f"host_{side}"].list.i
    return "host" if on_host else node.device[-5:]


def stalls(graph, looped):
    """What in a placed graph makes a GPU or the host wait, at each step."""
    nodes = {node.name: node for node in graph.node}
    for node in graph.node:
        if node.op == "_Retval" or (looped and not re.search("/body/|/cond/|while/", node.name)):
            continue
        scatters = re.fullmatch("ResourceScatter[A-Z][a-z]+", node.op) and "GPU" in node.device
        if scatters and not tf.as_dtype(node.attr["dtype"].type).is_floating:
            yield "host scatter", node.name
        for slot, edge in enumerate(e for e in node.input if not e.startswith("^")):
            name, _, output = edge.partition(":")
            source, output = nodes[name], int(output or 0)
            here, there = memory(source, "outputs", output), memory(node, "inputs", slot)
            handle = source.attr["output_types"].list.type[output] == tf.resource.as_datatype_enum
            if here != there and not handle and source.op != "Const":
                if here != "host":
                    kind = "read-back" if there == "host" else "between GPUs"
                    yield kind, f"{source.op} {name} -> {node.op}"
                elif source.op.startswith(("IteratorGetNext", "OptionalGetValue")):
                    yield "upload that was not prefetched", f"{name} -> {node.op}"


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_no_block_makes_a_gpu_wait(scenario, place, dumps):
    found = {kind: place(graph) for kind, graph in blocks(dumps / scenario)}
    assert found.keys() == {"block", "validate", "predict"}
    for kind, graph in found.items():
        assert any("GPU:0" in node.device for node in graph.node)
        assert sorted(set(stalls(graph, looped=kind != "predict"))) == [], kind


@pytest.mark.parametrize(
    "scenario",
    ["defaults", "one GPU", "mean of windows, invariant", "three heads, with unknown labels"],
)
def test_scores_are_counted_and_ranked_on_their_gpus(scenario, place, dumps):
    names = "count_labels|rank_begin|rank_collect|rank_share|rank_count|rank_finish"
    found = list(blocks(dumps / scenario, names))
    assert {kind for kind, _ in found} == set(names.split("|"))
    for kind, graph in found:
        placed = place(graph)
        assert any("GPU:0" in node.device for node in placed.node)
        assert sorted(set(stalls(placed, looped=False))) == [], kind


def test_the_check_finds_each_kind_of_stall(place, dumps):
    ((_, graph),) = blocks(dumps / "control")
    kinds = {kind for kind, _ in stalls(place(graph), looped=True)}
    assert kinds == {"read-back", "between GPUs", "host scatter"}
