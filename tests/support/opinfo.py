"""Runs PyTorch's own OpInfo samples through Pumice, against eager PyTorch."""

import pickle
import random
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import pumice

ENTRIES = {entry.full_name: entry for entry in op_db}
TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
UNDEFINED = re.compile(r"(new_)?empty(_like|_strided|_permuted)?$|resize_|resize_as_")
"""Entries whose results hold uninitialised memory."""
HALVES = (torch.float16, torch.bfloat16)
ANY_OF_EQUALS = ("topk", "kthvalue", "median", "nanmedian")
"""Among equal elements, PyTorch leaves open whose position these return."""
SORTS = ("sort", "argsort")
"""Unless asked to be stable, PyTorch leaves the order of equal elements open. Pumice's sort always is."""
REMAINDERS = ("fmod", "remainder", "__rmod__")
"""PyTorch's float32 kernels give NaN where the quotient overflows."""
_PAGE = (Path(__file__).parents[2] / "docs" / "operators.md").read_text()
ON_GPU = set(re.findall(r"`([\w.]+)`", _PAGE[_PAGE.index("## On the GPU") :]))
_BATCH = 12


@dataclass
class Outcome:
    """`verdict` is "gpu", "refused", "wrong" or "crashed"; or why the entry does not count."""

    verdict: str
    samples: int = 0
    cpu_ops: list[str] = field(default_factory=list)
    detail: str = ""


class Calls(torch.nn.Module):
    """Several samples as one model, whose inputs are their tensors."""

    def __init__(self, entry, samples):
        super().__init__()
        self.operator = entry.op
        self.leaves, self.spec = pytree.tree_flatten(
            [(x.input, x.args, x.kwargs) for x in samples], is_leaf=_is_size
        )

    def inputs(self):
        return tuple(x.detach().clone() for x in self.leaves if isinstance(x, torch.Tensor))

    def forward(self, *tensors):
        pending = iter(tensors)
        leaves = [next(pending) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        return [
            self.operator(first, *args, **kwargs)
            for first, args, kwargs in pytree.tree_unflatten(leaves, self.spec)
        ]


def _is_size(value):
    return isinstance(value, torch.Size)


def run_entry(name, dtype, most=None):
    """With `most`, a seeded choice of that many samples."""
    entry = ENTRIES[name]
    if dtype not in entry.supported_dtypes("cpu"):
        return Outcome("other types only")
    if UNDEFINED.match(entry.name):
        return Outcome("not deterministic")
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        samples = [x for x in entry.sample_inputs("cpu", dtype) if _runs_in_eager(entry, x)]
        if most is not None and len(samples) > most:
            samples = random.Random(name).sample(samples, most)
        outcomes = [
            x for at in range(0, len(samples), _BATCH) for x in _run(entry, samples[at : at + _BATCH])
        ]
    for verdict in "crashed", "wrong", "not deterministic", "refused", "gpu":
        if matching := [x for x in outcomes if x.verdict == verdict]:
            cpu_ops = sorted({op for x in outcomes for op in x.cpu_ops})
            return Outcome(verdict, sum(x.samples for x in outcomes), cpu_ops, matching[0].detail)
    return Outcome("not captured")


def _runs_in_eager(entry, sample):
    try:
        model = Calls(entry, [sample])
        model(*model.inputs())
    except Exception:
        return False
    return True


def _run(entry, samples):
    outcome = _run_together(entry, samples)
    if outcome.verdict != "not captured" or len(samples) == 1:
        return [outcome]
    return _run(entry, samples[: len(samples) // 2]) + _run(entry, samples[len(samples) // 2 :])


def _run_together(entry, samples):
    model = Calls(entry, samples)
    try:
        program = pumice.compile(model, model.inputs())
    except pumice.UnsupportedError as error:
        captured = not str(error).startswith("torch.export")
        return Outcome("refused", len(samples), detail=str(error)) if captured else Outcome("not captured")
    except Exception as error:
        return Outcome("crashed", detail=repr(error))
    steps = [value.op for value in program._main.graph.values]
    if any(
        getattr(step, "reason", "").startswith("it draws") or "dropout is" in getattr(step, "reason", "")
        for step in steps
    ):
        return Outcome("not deterministic")
    ours = model.inputs()
    try:
        got = program(*ours)
        pickle.dumps(program)  # which verifies the file as a reader would
    except Exception as error:
        return Outcome("crashed", detail=repr(error))
    if wrong := _first_wrong(entry, samples, got, ours):
        return Outcome("wrong", detail=wrong)
    reasons = "; ".join(dict.fromkeys(step.reason for step in steps if getattr(step, "reason", "")))
    return Outcome(
        "refused" if program.report.cpu_ops else "gpu", len(samples), program.report.cpu_ops, reasons
    )


def _references(entry, samples):
    """The results and the changed inputs of eager PyTorch, then of each other way that is as right."""
    model = Calls(entry, samples)
    found = [(model(*(inputs := model.inputs())), inputs)]
    if any(x.dtype in HALVES for x in inputs):  # eager rounds after each inner step, and may overflow there
        wider = torch.float64 if entry.name in REMAINDERS else torch.float32
        wide = [x.to(wider) if x.dtype in HALVES else x for x in model.inputs()]
        with suppress(RuntimeError):
            found.append((model(*wide), wide))
    if entry.name in SORTS:
        model.operator = partial(_sort_stably, entry.op)
        found.append((model(*(inputs := model.inputs())), inputs))
    return found


def _sort_stably(sort, x, *args, **kwargs):
    return sort(x, **dict(zip(("dim", "descending"), args, strict=False)) | kwargs | {"stable": True})


def _first_wrong(entry, samples, results, inputs):
    """`inputs` are as the calls left them."""
    references = [[*given, changed] for given, changed in _references(entry, samples)]
    for sample, result, *allowed in zip([*samples, None], [*results, inputs], *references, strict=True):
        errors = [_difference(entry, sample, result, allowed[0], reference) for reference in allowed]
        if all(errors):
            return f"{errors[0]} in {sample.summary() if sample else 'the inputs'}"
    return None


def _difference(entry, sample, got, eager, reference):
    """What is wrong with `got`, if anything. Types must be `eager`'s, and values `reference`'s."""
    got, eager, want = (pytree.tree_leaves(x) for x in (got, eager, reference))
    if len(got) != len(want):
        return f"{len(got)} results, expected {len(want)}"
    if entry.name in ANY_OF_EQUALS and sample is not None and len(got) == 2:
        got[1], want[1] = (_pointed_at(entry, sample, places) for places in (got[1], want[1]))
        eager[1] = want[1]
    try:
        for ours, typed, theirs in zip(got, eager, want, strict=True):
            if isinstance(theirs, torch.Tensor):
                _assert_close(ours, theirs.to(typed.dtype))
            else:
                assert ours == theirs, f"{ours!r}, expected {theirs!r}"
    except AssertionError as error:
        return " ".join(str(error).split())
    return None


def _pointed_at(entry, sample, places):
    x, given = sample.input, sample.args[entry.name in ("topk", "kthvalue") :]
    dim = given[0] if given else sample.kwargs.get("dim", -1)
    return x.gather(dim, places if places.dim() == x.dim() else places.unsqueeze(dim)) if x.dim() else places


def _assert_close(ours, theirs):
    if theirs.layout != torch.strided:
        assert ours.layout == theirs.layout
        ours, theirs = ours.to_dense(), theirs.to_dense()
    tolerance = TOLERANCES.get(theirs.real.dtype, 0)
    # A sum's rounding follows the size of its terms, for which the results' mean size stands in.
    finite = (
        theirs[theirs.isfinite()].abs() if tolerance and theirs.dtype != torch.complex32 else torch.zeros(0)
    )
    scale = max(float(finite.double().mean()), 1) if finite.numel() else 1
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def run_on_vk(name, dtype, most):
    """What is wrong with the entry's results on the "vk" device, if anything."""
    from pumice.pytorch.device import seeds

    entry = ENTRIES[name]
    torch.manual_seed(0)
    samples = [x for x in entry.sample_inputs("cpu", dtype) if _runs_in_eager(entry, x)]
    for sample in random.Random(name).sample(samples, min(most, len(samples))):
        model = Calls(entry, [sample])
        theirs = model.inputs()
        if UNDEFINED.match(entry.name) or any(x.layout != torch.strided for x in theirs):
            continue
        ours, want = [x.to("vk") for x in theirs], model(*theirs)
        if any(getattr(x, "layout", torch.strided) != torch.strided for x in want):
            continue
        with patch.object(seeds, "next_seed", wraps=seeds.next_seed) as draws:
            results = pytree.tree_map_only(
                torch.Tensor, lambda x: x.cpu() if x.is_vk else x, (model(*ours), ours)
            )
        if draws.called:  # not deterministic
            continue
        if wrong := _first_wrong(entry, [sample], *results):
            return wrong
    return None


_SHARES = {
    "float32": 36,
    "float16": 10,
    "bfloat16": 6,
    "float64": 4,
    "int64": 8,
    "int32": 4,
    "int8": 4,
    "uint8": 4,
    "bool": 6,
}


def _share(dtype, count):
    names = [name for name, x in ENTRIES.items() if getattr(torch, dtype) in x.supported_dtypes("cpu")]
    return [(name, dtype) for name in random.Random(dtype).sample(sorted(names), count)]


SHARE = [pair for item in _SHARES.items() for pair in _share(*item)]
"""A seeded choice of entries and types."""
