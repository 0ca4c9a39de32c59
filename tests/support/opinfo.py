"""Runs PyTorch's own OpInfo samples through Pumice, against eager PyTorch."""

import pickle
import random
import re
import warnings
from contextlib import suppress
from copy import copy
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
ANY_OF_EQUALS = ("topk", "kthvalue", "median", "nanmedian", "mode")
"""Among equal elements, PyTorch leaves open whose position these return."""
SORTS = ("sort", "argsort")
"""Unless asked to be stable, PyTorch leaves the order of equal elements open. Pumice's sort always is."""
REMAINDERS = ("fmod", "remainder", "__rmod__")
"""PyTorch's float32 kernels give NaN where the quotient overflows."""
SIGNS_OPEN = ("svd", "linalg.svd", "linalg.eigh")
"""Their vectors are judged by what they reconstruct, and by being orthonormal."""
ON_HOST = ("tensor_split",)
"""On any device, PyTorch wants their other arguments on the CPU."""
_PAGE = (Path(__file__).parents[2] / "docs" / "operators.md").read_text()
ON_GPU = set(re.findall(r"`([\w.-]+)`", _PAGE[_PAGE.index("## On the GPU") :]))
"""Compiled, and also on "vk"."""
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
        self.operator = partial(_multiplied_out, entry) if entry.name in SIGNS_OPEN else entry.op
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


def _multiplied_out(entry, *args, **kwargs):
    found = entry.op(*args, **kwargs)
    if entry.name == "linalg.eigh":
        u, values, v = found.eigenvectors, *found
    else:
        u, values, v = found if entry.name == "svd" else (found.U, found.S, found.Vh.mH)
    count = values.shape[-1]
    return (
        values,
        u[..., :count] * values[..., None, :] @ v[..., :count].mH,
        *((x.mH @ x).detach() for x in (u, v)),
    )


class Gradients(Calls):
    """Of one sample, by each of its tensors that asks for one."""

    def forward(self, *tensors):
        wanted = [x.requires_grad for x in self.leaves if isinstance(x, torch.Tensor)]
        tensors = [x.requires_grad_(is_wanted) for x, is_wanted in zip(tensors, wanted, strict=True)]
        with torch.enable_grad():
            results = [
                x for x in pytree.tree_leaves(super().forward(*tensors)) if getattr(x, "requires_grad", False)
            ]
        draws = torch.Generator().manual_seed(0)
        seeds = [
            torch.randn(x.shape, dtype=torch.complex64 if x.is_complex() else None, generator=draws).to(x)
            for x in results
        ]
        sources = [x for x in tensors if x.requires_grad]
        return torch.autograd.grad(results, sources, seeds, allow_unused=True) if results else ()


def _is_size(value):
    return isinstance(value, torch.Size)


def run_entry(name, dtype, most=None, variant=copy):
    """With `most`, a seeded choice of that many samples. `variant` is one of `opinfo_variants.VARIANTS`."""
    entry = variant(ENTRIES[name])
    if dtype not in entry.supported_dtypes("cpu"):
        return Outcome("other types only")
    if UNDEFINED.match(entry.name):
        return Outcome("not deterministic")
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        samples = _samples(entry, dtype, most)
        outcomes = [
            x for at in range(0, len(samples), _BATCH) for x in _run(entry, samples[at : at + _BATCH])
        ]
    for verdict in "crashed", "wrong", "not deterministic", "refused", "gpu":
        if matching := [x for x in outcomes if x.verdict == verdict]:
            cpu_ops = sorted({op for x in outcomes for op in x.cpu_ops})
            return Outcome(verdict, sum(x.samples for x in outcomes), cpu_ops, matching[0].detail)
    return Outcome("not captured")


def _samples(entry, dtype, most, with_gradients=False):
    torch.manual_seed(0)
    samples = [x for x in entry.sample_inputs("cpu", dtype, with_gradients) if _runs_in_eager(entry, x)]
    return (
        samples
        if most is None or len(samples) <= most
        else random.Random(entry.full_name).sample(samples, most)
    )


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


def run_on_vk(name, dtype, most=None, variant=copy):
    """Like `run_entry`, on the "vk" device. In float32 and complex64 it also compares the gradients."""
    import pumice.eager  # noqa: F401
    from pumice.pytorch.device import on_cpu, seeds, tracing  # noqa: F401 (or it would import the patch)

    entry, trips, run_on_cpu = variant(ENTRIES[name]), {}, on_cpu.taking_numbers
    if dtype not in entry.supported_dtypes("cpu"):
        return Outcome("other types only")
    if UNDEFINED.match(entry.name):
        return Outcome("not deterministic")
    has_gradients = entry.supports_autograd and dtype in (torch.float32, torch.complex64)
    with (
        warnings.catch_warnings(record=True) as said,
        torch.no_grad(),
        patch.object(on_cpu, "_announced", set()),
        patch.object(
            on_cpu, "taking_numbers", lambda op, args: run_on_cpu(trips.setdefault(str(op), op), args)
        ),
        patch.object(seeds, "next_seed", wraps=seeds.next_seed) as draws,
    ):
        warnings.simplefilter("always")
        samples = _samples(entry, dtype, most, has_gradients)
        for sample in samples:
            try:
                wrong = _wrong_on_vk(entry, sample, has_gradients)
            except Exception as error:
                if not (isinstance(error, NotImplementedError) and _has_sparse(entry, sample)):
                    return Outcome("crashed", detail=f"{error!r} in {sample.summary()}")
                return Outcome("refused", len(samples), detail="it has no kernels for sparse tensors")
            if draws.called:
                return Outcome("not deterministic")
            if wrong:
                return Outcome("wrong", detail=wrong)
    reasons = dict(x for y in said for x in re.findall(r'"vk" runs (\S+) on the CPU: (.*)', str(y.message)))
    if silent := trips.keys() - reasons.keys():
        return Outcome("wrong", detail=f"{silent} ran on the CPU without a warning")
    verdict = "refused" if trips else "gpu" if samples else "no samples"
    return Outcome(verdict, len(samples), sorted(trips), "; ".join(reasons.values()))


def _has_sparse(entry, sample):
    model = Calls(entry, [sample])
    tensors = pytree.tree_leaves([model.inputs(), model(*model.inputs())])
    return any(getattr(x, "layout", torch.strided) != torch.strided for x in tensors)


def _off_vk(x):
    """Where there is CUDA, some samples ask for their results there."""
    return x.detach().cpu() if x.device.type == "vk" else x.detach()


def _wrong_on_vk(entry, sample, has_gradients):
    def on_vk(model):
        given = [
            x if x.is_cuda or (at and entry.name in ON_HOST) else x.to("vk")
            for at, x in enumerate(model.inputs())
        ]
        model.leaves = [
            "vk" if isinstance(x, str | torch.device) and str(x) == "cpu" else x for x in model.leaves
        ]
        return pytree.tree_map_only(torch.Tensor, _off_vk, (model(*given), given))

    if (wrong := _first_wrong(entry, [sample], *on_vk(Calls(entry, [sample])))) or not has_gradients:
        return wrong
    try:
        expected = (model := Gradients(entry, [sample]))(*model.inputs())
    except RuntimeError:  # PyTorch has no derivative for this sample
        return None
    wrong = _difference(entry, None, found := on_vk(model)[0], expected, expected)
    if not wrong or _is_as_accurate(Gradients(entry, [sample]), found, expected):
        return None
    return f"{wrong} in the gradients of {sample.summary()}"


def _is_as_accurate(model, found, eager):
    """Where eager's own gradients are far from float64's, ours may be up to four times as far."""
    wider = {torch.float32: torch.float64, torch.complex64: torch.complex128}
    exact = model(*(x.to(wider.get(x.dtype, x.dtype)) for x in model.inputs()))
    compared = [x for x in zip(found, eager, exact, strict=True) if x[1] is not None and x[1].numel()]
    return all(
        ours.shape == x.shape and (ours - x).abs().max() <= 4 * (theirs - x).abs().max()
        for ours, theirs, x in compared
    )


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
