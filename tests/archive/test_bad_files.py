import copy
import json
import pickle
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import VERSION_1, EveryPrimitive, graph_of, rewrite
from support.oracle import through_the_cpu

import pumice

WHOLE, GRAPH = VERSION_1.read_bytes(), graph_of(VERSION_1)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("bad") / "bad.pumice"


def refused(path, cause=None):
    """Before anything reaches the driver."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pumice.program.program.Executable", lambda *_: pytest.fail("it was compiled"))
        with pytest.raises(pumice.FormatError, match=cause) as error:
            pumice.load(path)
    assert str(path) in str(error.value) and "\n" not in str(error.value)


@given(st.integers(1, len(WHOLE) - 1))
def test_a_truncated_file(path, length):
    path.write_bytes(WHOLE[:length])
    refused(path, "cut short")


@settings(max_examples=400)
@given(st.integers(0, len(WHOLE) - 1) | st.integers(0, 100) | st.integers(-2500, -1), st.integers(0, 7))
def test_a_flipped_bit(path, position, bit):
    altered = bytearray(WHOLE)
    altered[position] ^= 1 << bit
    path.write_bytes(altered)
    refused(path)


def header(text):
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "is empty"),
        (WHOLE + b"\n", "something has been added"),
        (b"PK\3\4" + bytes(50), "pumice export"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (pickle.dumps([1] * 9), "another format"),
        (safetensors.torch.save({"x": torch.ones(2)}), "Pumice did not save it"),
        ((1 << 30).to_bytes(8, "little") + b"{}", "header claims 1,073,741,824 bytes"),
        (header(b'{"a":' + b"[" * 100_000), "nests more than 100"),
        (header(b'{"a":' + b"[" * 200 + b"]" * 200 + b"}"), "nests more than 100"),
        (header(b'{"\xff": 1}'), "header is damaged"),
    ],
    ids=range(10),
)
def test_other_files(path, contents, cause):
    path.write_bytes(contents)
    refused(path, cause)


def test_a_newer_file(path):
    refused(rewrite(VERSION_1, path, "something new", version="3"), "format version 3.*upgrade Pumice")


def test_a_huge_claim_takes_no_memory(path):
    size = 2**40
    metadata = {"format": "pumice", "version": "1", "graph": "", "checksum": "0"}
    tensor = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
    path.write_bytes(header(json.dumps({"__metadata__": metadata, "x": tensor}).encode()))
    tracemalloc.start()
    refused(path, "cut short")
    assert tracemalloc.get_traced_memory()[1] < 1 << 20
    tracemalloc.stop()


def changed(op, /, **changes):
    graph = copy.deepcopy(GRAPH)
    value = next(x for x in graph["programs"]["main"]["values"] if x["op"] == op)
    value.update({key: change(value[key]) if callable(change) else change for key, change in changes.items()})
    return graph


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        (changed("view", index=lambda index: [*index[:-1], 99]), "index leaves the operand"),
        (changed("view", index=lambda index: [*index[:-1], [[1, ["%", -1, 0]]]]), "index leaves the operand"),
        (changed("constant", shape=lambda shape: [2 * shape[0], *shape[1:]]), "weight has another type"),
        (changed("input", shape=[2, 99]), "not the graph's inputs"),
        (changed("matmul", operands=lambda x: [x[0], 9999]), "refers to number 9999"),
        (changed("matmul", operands=lambda x: [x[0], -1]), "refers to number -1"),
        (changed("conv", groups=3), "groups are uneven"),
        (changed("gather", sources=[None, 9]), "source is no axis"),
        (changed("elementwise", function="shift_left"), "does not take this type|operands is wrong"),
        (changed("sort", axis=7), "no such axis"),
        (changed("scan", kind="div"), "type is wrong"),
        (changed("pad", op="system"), "'system' is unknown"),
    ],
)
def test_a_graph_that_breaks_a_rule(path, graph, cause):
    refused(rewrite(VERSION_1, path, graph), cause)


def test_a_graph_that_is_only_valid_at_the_examples_size(path):
    axes = ({0: torch.export.Dim("n", max=99)},)
    pumice.export(lambda x: x.flip(0), (torch.ones(4),), path, dynamic_shapes=axes)
    graph = graph_of(path)
    graph["programs"]["main"]["values"][-1]["index"] = [[[3], [-1, "i0"]]]
    program = pumice.load(rewrite(path, path.with_name("other"), graph))
    assert program(torch.arange(4.0)).tolist() == [3, 2, 1, 0]
    for size in 3, 5:
        with pytest.raises(pumice.FormatError, match="index leaves the operand"):
            program(torch.ones(size))


@pytest.mark.filterwarnings("ignore:Pumice runs these operators")
@pytest.mark.parametrize(
    "changes",
    [
        {"operator": "builtins:eval"},
        {"operator": "torch:load"},
        {"operator": "_operator:attrgetter"},
        {"operator": "aten.from_file.default"},
        {"operator": "aten.save.default"},
        {"operator": "aten.add_.Tensor"},
        {"operator": "aten.manual_seed.default"},
        {"operator": "load_library.__call__.__call__"},
        {"operator": "debugprims.load_tensor.default"},
        {"operator": "profiler._record_function_enter.default"},
        {"arguments": [{"torch": "load"}]},
        {"arguments": [{"tuple": [{"operator": "aten.from_file.default"}]}]},
        {"keywords": {"dict": {"x": {"graph": [{"kind": "call_function", "operator": "builtins:exec"}]}}}},
    ],
    ids=str,
)
def test_a_file_names_only_operators_without_side_effects(path, changes):
    pumice.export(through_the_cpu, (torch.eye(2),), path)
    graph = graph_of(path)
    next(x for x in graph["programs"]["main"]["values"] if x["op"] == "host_call").update(changes)
    refused(rewrite(path, path.with_name("other"), graph), "would run something on the CPU")


def test_a_file_cannot_make_objects_of_any_class(path):
    graph = copy.deepcopy(GRAPH)
    result = graph["programs"]["main"]["signature"]["result"]["container"]
    result |= {"form": "object", "class": "subprocess:Popen"}
    made = pumice.load(rewrite(VERSION_1, path, graph))(*EveryPrimitive.arguments(2))
    assert type(made).__name__ == "SimpleNamespace"


def places(item, path=()):
    parts = item.items() if isinstance(item, dict) else enumerate(item) if isinstance(item, list) else ()
    return [found for key, part in parts for found in [((*path, key), part), *places(part, (*path, key))]]


PLACES = places(GRAPH)
NUMBERS = [(at, x) for at, x in PLACES if type(x) is int and "origin" not in at and "checksums" not in at]
EDITS = st.one_of(
    st.builds(lambda place, step: (place[0], place[1] + step), st.sampled_from(NUMBERS), st.integers(-3, 3)),
    st.builds(
        lambda place, x: (place[0], x), st.sampled_from(NUMBERS), st.sampled_from([0, 1, 2**31, -(2**40)])
    ),
    st.builds(lambda place, other: (place[0], other[1]), st.sampled_from(PLACES), st.sampled_from(PLACES)),
)


@settings(max_examples=500)
@given(st.lists(EDITS, min_size=1, max_size=2), st.sampled_from([1, 5, 9]))
@pytest.mark.slow
def test_no_graph_makes_a_kernel_leave_its_tensors(path, edits, length):
    """Tests check each access that a kernel makes, and raise DeviceError for one outside."""
    graph = copy.deepcopy(GRAPH)
    for (*way, last), replacement in edits:
        with suppress(LookupError, TypeError):  # an earlier edit removed the place
            item = graph
            for key in way:
                item = item[key]
            item[last] = copy.deepcopy(replacement)
    batch, scale = EveryPrimitive.arguments(length)
    with suppress(pumice.FormatError, pumice.InputError, pumice.UnsupportedError, IndexError):
        pumice.load(rewrite(VERSION_1, path, graph))(
            {name: np.asarray(x) for name, x in batch.items()}, scale
        )


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        ("unpack", {"position": 7}, "no such result"),
        ("unpack", {"shape": [3, 300]}, "shape"),
        ("cond", {"results": 9}, "results are missing"),
        ("for_loop", {"count": 4}, "other shapes"),
        ("read_size", {"size": 3}, "no argument gives the size"),
        ("lu_panel", {"shape": [1, 3, 3]}, "leaves the operand|shape is wrong"),
    ],
)
def test_branches_loops_and_panels_are_verified(path, op, change, message):
    graph = graph_of(kept := VERSION_1.with_name("version_2_decisions.pumice"))
    next(x for x in graph["programs"]["main"]["values"] if x["op"] == op).update(change)
    refused(rewrite(kept, path.with_name("other"), graph), message)


def test_the_graph_of_a_branch_is_verified_too(path):
    graph = graph_of(kept := VERSION_1.with_name("version_2_decisions.pumice"))
    _, flipping = next(x for x in graph["programs"]["main"]["values"] if x["op"] == "cond")["graphs"]
    next(x for x in flipping["values"] if x["op"] == "view")["index"][0] = 3
    refused(rewrite(kept, path.with_name("other"), graph), "leaves the operand")
