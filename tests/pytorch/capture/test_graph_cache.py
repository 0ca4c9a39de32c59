"""A graph from the cache is the one that capturing would give now, whatever has changed."""

import json
import os
import subprocess
import sys
import warnings
import zlib
from contextlib import ExitStack
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from support.commands import succeeds
from support.interpreter import interpret
from support.oracle import assert_same, check
from torch import nn
from torch._decomp import decomposition_table
from torch.export import Dim

import pumice
from pumice import cache
from pumice.ir import DType, ops
from pumice.pytorch.capture import capture, graph_cache
from pumice.pytorch.translate.registry import TRANSLATIONS, aten

SCALE = 2.0


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PUMICE_CACHE", str(tmp_path))
    return tmp_path / "graphs"


@pytest.fixture
def misses(monkeypatch):
    """The programs that have been decomposed."""
    seen, decompose = [], graph_cache.decompose
    monkeypatch.setattr(graph_cache, "decompose", lambda x: seen.append(x) or decompose(x))
    return seen


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(3))
        self.temperature = nn.Parameter(torch.tensor(2.0))
        self.register_buffer("shift", torch.randn(3))
        self.register_buffer("unsaved", torch.randn(3), persistent=False)
        self.table, self.offset, self.listed, self.inner = torch.randn(3), 1.0, [1, 2, 3], nn.Identity()
        self.enclosed = enclosed = SimpleNamespace(number=1.0)
        self.closure = lambda x: x - enclosed.number
        self.zero = 0.0

    def forward(self, x):
        x = self.inner(x * self.first + self.second) * SCALE + self.offset + self.shift * self.unsaved
        x = self.closure(x) / self.temperature + self.table + torch.tensor(self.listed)
        with torch.autocast("cpu", enabled=False):
            x = F.relu(x) + x * float(os.environ.get("EXAMPLE_FACTOR", "1"))
        return torch.atan2(torch.full_like(x, self.zero), -x.abs()) + (-x if self.training else x)


def tie(model, _):
    model.second = model.first


OTHER_GRAPHS = {
    "global": lambda _, patch: patch.setitem(globals(), "SCALE", 3.0),
    "closure": lambda model, _: setattr(model.enclosed, "number", 5.0),
    "attribute": lambda model, _: setattr(model, "offset", 1.001),
    "sign of a zero": lambda model, _: setattr(model, "zero", -0.0),
    "hook": lambda model, _: model.inner.register_forward_hook(lambda *given: given[-1] * 2),
    "patched class": lambda _, patch: patch.setattr(nn.Identity, "forward", lambda _, x: -x),
    "patched function": lambda _, patch: patch.setattr(F, "relu", torch.tanh),
    "environment": lambda _, patch: patch.setenv("EXAMPLE_FACTOR", "2"),
    "training": lambda model, _: model.train(),
    "tied weights": tie,
    "constant": lambda model, _: model.table.add_(1),
    "list made a tensor": lambda model, _: model.listed.reverse(),
    "scalar": lambda model, _: model.temperature.add_(1),
}
SAME_GRAPH = {
    "weight": lambda model, _: model.first.add_(1),
    "weight, unseen by its version": lambda model, _: model.first.detach().numpy().fill(3),
    "new weight": lambda model, _: setattr(model, "second", nn.Parameter(torch.randn(3))),
    "buffer": lambda model, _: model.shift.add_(1),
    "unsaved buffer": lambda model, _: model.unsaved.add_(1),
}


def captured_result(model, x):
    (result,) = interpret(capture(model, (x,), {})[0], x.numpy())
    return torch.from_numpy(result)


@pytest.mark.slow
def test_every_change_to_a_model_is_seen(misses):
    def fresh():
        torch.manual_seed(0)
        return Everything().eval()

    x = torch.linspace(-3, 3, 6).view(2, 3)
    before = captured_result(fresh(), x)
    assert_same(before, fresh()(x))
    for name, change in (OTHER_GRAPHS | SAME_GRAPH).items():
        misses.clear()
        with pytest.MonkeyPatch.context() as patch:
            change(model := fresh(), patch)
            assert not torch.allclose(model(x), before, rtol=1e-5, atol=1e-5), name
            torch.testing.assert_close(captured_result(model, x), model(x), msg=name)
        assert len(misses) == (name in OTHER_GRAPHS), name


class Sum(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.register_buffer("first", first)
        self.register_buffer("second", second)

    def forward(self, x):
        return x * self.first + self.second


def test_weights_that_only_share_memory_are_told_from_tied_ones(misses):
    """Tensors that NumPy made have a storage each, so that export does not see what they share."""
    memory, x = np.arange(9, dtype=np.float32), torch.ones(3)
    for start in 0, 1, 3, 6:
        model = Sum(torch.from_numpy(memory[:3]), torch.from_numpy(memory[start : start + 3]))
        assert_same(captured_result(model, x), model(x))
    assert len(misses) == 3


def test_passes_see_the_new_weights(misses):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval(), torch.randn(2, 4)
    check(model, x)
    model[1].running_var.fill_(9)
    check(model, x)
    assert len(misses) == 1


def test_a_state_starts_from_the_models_tensor_and_leaves_it_alone(misses):
    class Counter(Sum):
        def forward(self, x):
            return self.first.add_(x) + self.second

    x = torch.ones(3)
    for start in 1.0, 5.0:
        model = Counter(torch.full((3,), start), torch.zeros(3))
        program = pumice.compile(model, (x,))
        assert model.first.tolist() == [start] * 3
        model.first.zero_()
        assert [program(x)[0].item() for _ in range(2)] == [start + 1, start + 2]
    assert len(misses) == 1
    memory = np.ones(4, np.float32)
    with pytest.raises(pumice.UnsupportedError, match="shares memory"):
        pumice.compile(Counter(torch.from_numpy(memory[:3]), torch.from_numpy(memory[1:])), (x,))


def test_an_examples_strides(misses):
    def doubled(x):
        x.contiguous().mul_(2)
        return x + 1

    for _ in range(2):
        check(doubled, torch.randn(2, 3))
        check(doubled, torch.randn(3, 2).T)
    assert len(misses) == 2


def test_dynamic_shapes(misses):
    def counted(x):
        return x * x.shape[0]

    def compiled(size):
        return pumice.compile(counted, (torch.ones(4),), dynamic_shapes=size and ({0: size},))

    for _ in range(2):
        for size, longest in (None, 4), (Dim("n", max=6), 6), (Dim("n", max=8), 8):
            program = compiled(size)
            assert_same(program(torch.ones(longest)), counted(torch.ones(longest)))
            with pytest.raises(pumice.InputError):
                program(torch.ones(longest + 1))
    assert len(misses) == 3


def test_a_guard_that_no_operator_shows(misses):
    def signature(least):
        def function(x):
            return x + 1 if x.shape[0] % least == 0 else x

        return capture(function, (torch.ones(12),), {}, ({0: Dim.DYNAMIC},))[1]

    first, other, again = signature(3), signature(4), signature(3)
    assert first.guards == again.guards != other.guards and len(misses) == 2


def test_arguments_and_results_have_the_live_classes(misses):
    def compiled():
        @dataclass
        class Result:
            doubled: torch.Tensor

        torch.export.register_dataclass(Result, serialized_type_name=f"Result{id(Result)}")
        return Result, pumice.compile(lambda given: Result(given["x"] * 2), ({"x": torch.ones(2)},))

    for kind, program in compiled(), compiled():
        assert type(program({"x": torch.ones(2)})) is kind
    assert len(misses) == 1


def test_versions_and_settings_are_in_the_key(misses):
    def run(**options):
        capture(torch.neg, (torch.ones(2),), {}, **options)

    changes = [
        lambda patch, _: patch.setattr(torch, "__version__", "2.99.0"),
        lambda patch, _: patch.setattr(np, "__version__", "9.0"),
        lambda patch, _: patch.setattr(cache, "source_version", lambda: "edited"),
        lambda _, stack: stack.enter_context(torch.autocast("cpu")),
        lambda _, stack: stack.enter_context(torch.inference_mode()),
    ]
    run()
    for count, change in enumerate(changes, start=2):
        with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
            change(patch, stack)
            run()
        assert len(misses) == count
    misses.clear()
    run()
    run(dtypes={DType.INT32})
    assert len(misses) == 1


@pytest.mark.parametrize("patched", ["function", "rule", "kernel", "mode"])
def test_nothing_is_kept_or_taken_while_pytorch_is_patched(folder, misses, monkeypatch, patched):
    capture(F.softshrink, (torch.ones(2),), {})
    with ExitStack() as stack:
        if patched == "function":
            where = torch.where
            monkeypatch.setattr(torch, "where", lambda *given: where(*given))
        elif patched == "rule":
            monkeypatch.setitem(decomposition_table, aten.softshrink.default, lambda x, *_: x)
        elif patched == "kernel":
            library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            library.impl("softshrink", lambda x, *_: x.clone(), "CPU")
        else:
            stack.enter_context(torch.overrides.BaseTorchFunctionMode())
        capture(F.softshrink, (torch.ones(2),), {})
    assert len(misses) == 2 and len(list(folder.iterdir())) == 1


def test_a_custom_operators_own_decomposition_may_change(folder):
    x, factors = torch.ones(2), []
    with torch.library._scoped_library("graph_cache_test", "DEF") as library:
        library.define("scaled(Tensor x) -> Tensor")
        library.impl("scaled", lambda x: x * factors[-1], "CompositeImplicitAutograd")
        for factor in 2, 3:
            factors.append(factor)
            assert_same(captured_result(torch.ops.graph_cache_test.scaled.default, x), x * factor)
    assert not folder.exists()


def test_what_capturing_computes_from_a_weight_is_not_kept(folder):
    class Inverse(Sum):
        def forward(self, x):
            return x + torch.linalg.inv(self.first)

    for scale in 2, 4:
        model = Inverse(torch.eye(2) * scale, None)
        assert_same(captured_result(model, torch.ones(2, 2)), model(torch.ones(2, 2)))
    assert not folder.exists()


def test_a_complex_weight_is_not_kept():
    for number in 1j, 2j:
        model = Sum(torch.full((2,), number), torch.zeros(2))
        assert pumice.compile(model, (x := torch.ones(2),))(x).tolist() == [number] * 2


def test_what_it_computes_from_a_constant_is_kept_for_those_values(misses):
    x = torch.ones(2, 2)
    for scale in 2, 4, 2:
        matrix = torch.eye(2) * scale
        assert_same(captured_result(lambda x, m=matrix: x + torch.linalg.inv(m), x), x + matrix.inverse())
    assert len(misses) == 2


def test_a_translation_that_looks_at_a_weight_is_not_kept(folder, monkeypatch):
    def looking(x, weight):
        return x * float(weight.op.weight.array[0])

    translation = replace(TRANSLATIONS[aten.mul.Tensor], function=looking)
    monkeypatch.setitem(TRANSLATIONS, aten.mul.Tensor, translation)
    for number in 2.0, 3.0:
        model = Sum(torch.full((2,), number), torch.zeros(2))
        assert_same(captured_result(model, torch.ones(2)), model(torch.ones(2)))
    assert not folder.exists()


def test_what_would_not_be_read_back_exactly_is_not_kept():
    for _ in range(2):
        graph, _ = capture(lambda x: torch.full_like(x, -float("nan")), (torch.ones(2),), {})
        assert [np.signbit(x.op.number) for x in graph.values if isinstance(x.op, ops.Fill)] == [True]


def test_warnings_and_errors_come_again_with_todays_lines(misses, monkeypatch):
    decompose = graph_cache.decompose
    monkeypatch.setattr(
        graph_cache, "decompose", lambda x: warnings.warn("while decomposing", stacklevel=1) or decompose(x)
    )
    here = lambda x: torch.nextafter(x, x)  # noqa: E731
    moved = lambda x: torch.nextafter(x, x)  # noqa: E731
    with warnings.catch_warnings(action="ignore"):
        pumice.compile(here, (torch.eye(2),))
    with pytest.warns(UserWarning) as warned:
        program = pumice.compile(moved, (torch.eye(2),))
    first, second = (str(x.message) for x in warned)
    assert first == "while decomposing" and f"{__file__}:{moved.__code__.co_firstlineno}: moved" in second
    assert program(torch.eye(2) * 2).sum() == 4
    with pytest.warns(match="while decomposing"), pytest.raises(pumice.UnsupportedError, match="nextafter"):
        pumice.compile(here, (torch.eye(2),), fallback=False)
    assert len(misses) == 1


def test_a_file_is_the_same_from_the_cache(misses, tmp_path):
    class Attention(nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    layers = (
        nn.Upsample(scale_factor=2),
        nn.Conv2d(2, 2, 3),
        nn.GroupNorm(1, 2),
        nn.ConvTranspose2d(2, 2, 2, 2),
    )
    model, x = nn.Sequential(*layers, nn.LayerNorm(8), Attention()), torch.ones(2, 2, 3, 3)
    for name in "first", "second":
        pumice.export(model, (x,), tmp_path / name, precision="fp16", dynamic_shapes=({0: Dim.DYNAMIC},))
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes() and len(misses) == 1


def test_an_entry_holds_no_weights_or_source_and_can_be_cleared_or_switched_off(folder, misses, monkeypatch):
    model, x = Sum(torch.randn(4096), torch.randn(4096)), torch.ones(4096)
    capture(model, (x,), {})
    (entry,) = folder.iterdir()
    text = zlib.decompress(entry.read_bytes()[32:]).decode()
    assert len(text) < 4096 and "self.first" not in text
    with monkeypatch.context() as patch:
        patch.setenv("PUMICE_CACHE", "off")
        capture(model, (x,), {})
    assert len(misses) == 2
    assert succeeds("cache", "--json")["graphs"]["entries"] == 1
    assert succeeds("cache", "clear", "--json")["graphs"]["entries"] == 0


@pytest.mark.slow
def test_a_language_model(misses):
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    ids = torch.tensor([[3, 1, 4]])
    for _ in range(2):
        model = transformers.LlamaForCausalLM(config).eval()
        got = pumice.CausalLM(model, max_length=16).generate(ids, max_new_tokens=4)
        assert got.tolist() == model.generate(ids, max_new_tokens=4).tolist()
    assert len(misses) == 1


PROCESS = """
import json, sys, torch, pumice
from pumice.pytorch.capture import graph_cache
misses, decompose = [], graph_cache.decompose
graph_cache.decompose = lambda x: misses.append(x) or decompose(x)
torch.manual_seed(int(sys.argv[1]))
model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4)), torch.randn(3, 4)
print(flush=True)
sys.stdin.read()
program = pumice.compile(model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
torch.testing.assert_close(program(x[:2]), model(x[:2]))
print(json.dumps(len(misses)))
"""


@pytest.mark.slow
def test_two_processes_at_once_and_then_a_third(folder):
    def run(*seeds):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        children = [
            subprocess.Popen(
                [sys.executable, "-c", PROCESS, x], env=os.environ | {"PYTHONHASHSEED": x}, **pipes
            )
            for x in seeds
        ]
        for child in children:
            child.stdout.readline()
        for child in children:
            child.stdin.close()
        with ExitStack() as stack:
            return [json.loads(stack.enter_context(child).stdout.read()) for child in children]

    assert sum(run("1", "2")) >= 1
    assert run("3") == [0] and len(list(folder.iterdir())) == 1
