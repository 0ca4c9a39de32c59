"""A program from `torch.export.load` has lost what shares memory with what, and has its guards as text."""

import pytest
import torch
from support.oracle import assert_same
from support.routes import through_an_archive

import pumice
from pumice.pytorch.capture.export import as_module

DYNAMIC = [{0: torch.export.Dim.AUTO}]


def loaded(model, x, has_examples=True, **options):
    exported = torch.export.export(as_module(model), (x,), **options)
    if not has_examples:
        exported.example_inputs = None
    return through_an_archive(exported)


def through_windows(x):
    x.unfold(1, 1, 2).mul_(2)
    return x + 1


def through_an_expansion(x):
    y = x * 1e9
    torch.broadcast_tensors(y, x[None])[0].fill_(0.3)
    return y


def in_regions(x):
    y = x.clone()
    with torch.autocast("cpu", torch.bfloat16):
        windows = y.unfold(1, 1, 2)
        product = x.bfloat16() @ x.t()
    with torch.no_grad():
        windows = windows.neg_()
    return y, product, windows * 2


def beside_a_branch(x):
    y = torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,))
    return through_windows(y)


def through_a_slice_from_data(x):
    y, rows = x.clone(), x[0, 2].long().item()
    torch._check(rows >= 2)
    torch._check(rows <= 4)
    y.narrow(0, 0, rows).neg_()
    return through_windows(y)


def after_a_view_in_place(x):
    y = x.clone()
    y.t_()
    return through_windows(y)


def over_lists_that_overlap(x):
    torch._foreach_add_([x[1], x[2]], [x[0], x[1]])
    return x * 1


@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize(
    "model",
    [
        through_windows,
        through_an_expansion,
        in_regions,
        beside_a_branch,
        through_a_slice_from_data,
        after_a_view_in_place,
        over_lists_that_overlap,
    ],
)
def test_writes_are_eagers(model, is_inference):
    example, ours, theirs = (torch.arange(24.0).view(4, 6) for _ in range(3))
    with torch.inference_mode(is_inference):
        exported = loaded(model, example)
    examples = [x.meta.get("val") for x in exported.graph.nodes]
    assert_same([pumice.compile(exported)(ours), ours], [model(theirs), theirs])
    assert all(x.meta.get("val") is was for x, was in zip(exported.graph.nodes, examples, strict=True))


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_a_resized_out_with_an_alias_is_refused():
    def model(x):
        out = x.new_ones(5)
        tail = out[2:]
        return torch.cat([torch.add(x, tail.sum(), out=out), tail])

    with pytest.raises(pumice.UnsupportedError, match="add resizes its out="):
        pumice.compile(loaded(model, torch.arange(3.0)))


def test_writes_with_dynamic_sizes():
    def model(x):
        return through_windows(x.roll(1, 0).narrow(0, 1, x.shape[0] - 1).unflatten(1, (3, 2)).flatten(1))

    program = pumice.compile(loaded(model, torch.ones(5, 6), dynamic_shapes=DYNAMIC))
    assert_same(program(x := torch.arange(42.0).view(7, 6)), model(x))


@pytest.mark.parametrize("caller", ["model.py", "torchao_model.py"])
@pytest.mark.parametrize("has_examples", [True, False])
def test_each_archive_is_held_to_its_own_guards(has_examples, caller, tmp_path, monkeypatch):
    monkeypatch.setenv("PUMICE_CACHE", str(tmp_path))
    for special, other in (6, 7), (7, 6):

        def model(x, special=special):
            return x - 1 if x.shape[0] == special else x + 1

        exported = loaded(model, torch.ones(5), has_examples, dynamic_shapes=DYNAMIC)
        program = eval(
            compile("compile_it(exported)", caller, "eval"), {"compile_it": pumice.compile} | locals()
        )
        assert program(torch.ones(other)).tolist() == [2] * other
        with pytest.raises(pumice.InputError, match=rf"Ne\(s\d+, {special}\)"):
            program(torch.ones(special))
        assert (exported.example_inputs is not None) == has_examples


def test_a_write_to_an_input_warns_of_the_contiguous_that_export_dropped():
    archive = loaded(lambda x: x.contiguous().abs_(), -torch.ones(3, 2))
    with pytest.warns(match="drops a contiguous"):
        program = pumice.compile(archive)
    ours, theirs = -torch.ones(2, 3).T, -torch.ones(2, 3).T
    assert_same([program(ours), ours], [archive.module()(theirs), theirs])
