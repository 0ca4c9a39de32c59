"""Runs a program by one of the ways into Pumice, and says whether the results are eager PyTorch's.

A difference counts only if it is far larger than what float64, rounding noise put into each inexact step,
and another order of ties make of the same program.
"""

import re
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

import pumice
from support.fuzzing.programs import DYNAMIC
from support.routes import through_an_archive

ROUTES = ("compile", "saved", "archive", "dynamo", "vk")
FAILURES = ("wrong", "crashed")
_EPSILONS = {torch.float32: 1.2e-7, torch.float16: 1e-3, torch.bfloat16: 8e-3}
_TOLERANCES = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
_NOISY_RUNS = 24


class Outcome(NamedTuple):
    verdict: str
    """right, wrong, crashed, refused, ill-conditioned, or invalid if eager PyTorch cannot run it."""
    why: str = ""


def attempt(program, route):
    try:
        wanted = _in_eager(program)
        _in_eager(program, float64=True)
    except Exception:
        return (
            attempt(replace(program, last_layout=None), route) if program.last_layout else Outcome("invalid")
        )
    try:
        got = _through(program, route)
    except Exception as error:
        why = f"{type(error).__name__}: {' '.join(str(error).split())[:260]}"
        cause = getattr(error, "inner_exception", error)  # Dynamo wraps what a back end raises
        is_refusal = isinstance(cause, pumice.UnsupportedError | pumice.InputError)
        if is_refusal and program.last_layout:  # the other calls must still be right
            plain = attempt(replace(program, last_layout=None), route)
            return plain if plain.verdict in FAILURES else Outcome("refused", why)
        return Outcome("refused" if is_refusal or _pytorch_refuses(program, route) else "crashed", why)
    outcome = _judge(program, got, wanted)
    if outcome.verdict == "wrong" and route == "archive" and program.last_layout:
        # Export drops a `contiguous` that copied nothing, so for other strides the archive is the oracle.
        last = f"call {len(program.sizes) - 1}:"
        own = {key: x for key, x in _through(program, "module").items() if key.startswith(last)}
        return _judge(program, got, wanted | own)
    return outcome


def _pytorch_refuses(program, route):
    """Whether `torch.compile` raises with PyTorch's own back end too. A wrong result has no such excuse."""
    if route != "dynamo":
        return False
    try:
        _through(program, "aot_eager")
    except Exception:
        return True
    return False


def _observe(program, function, module, float64=False, device="cpu"):
    """For each call: the results, the inputs as they are left, and the gradients."""
    seen, names = {}, [x.name for x in program.input_leaves]
    for call in range(len(program.sizes)):
        inputs = dict(zip(names, program.inputs(call, float64, device), strict=True))
        with torch.set_grad_enabled(program.grad):
            results = function(*inputs.values())
        found = {f"result {at} ({program.outputs[at]})": y for at, y in enumerate(results)}
        found |= {f"input {name}": x for name, x in inputs.items()}
        if program.grad:
            found |= _gradients(results, inputs | dict(module.named_parameters()))
        seen |= {f"call {call}: {what}": x.detach().cpu().clone() for what, x in found.items()}
    return seen


def _gradients(results, tensors):
    ends, leaves = (
        [y for y in results if y.requires_grad],
        {k: x for k, x in tensors.items() if x.requires_grad},
    )
    weights = [
        (torch.arange(y.numel()) * 5 % 7 / 4 - 0.5).reshape(y.shape).to(y.dtype).to(y.device) for y in ends
    ]
    found = torch.autograd.grad(ends, [*leaves.values()], weights, allow_unused=True) if ends else []
    gradients = dict(zip(leaves, found, strict=False))
    return {
        f"gradient of {name}": torch.zeros_like(x) if gradients.get(name) is None else gradients[name]
        for name, x in leaves.items()
    }


def _in_eager(program, float64=False, watch=None):
    module = program.module(float64, watch=watch)
    torch.set_default_dtype(torch.float64 if float64 else torch.float32)  # which functions of integers give
    try:
        return _observe(program, module, module, float64)
    finally:
        torch.set_default_dtype(torch.float32)


def _through(program, route):
    on_vk = route == "vk" or (route == "dynamo" and program.seed % 3 == 0)
    if on_vk:
        __import__("pumice.eager")
    device = "vk" if on_vk else "cpu"
    module = program.module(device=device)
    if route == "vk":
        return _observe(program, module, module, device=device)
    if route in ("dynamo", "aot_eager"):
        torch.compiler.reset()
        compiled = torch.compile(module, backend="pumice" if route == "dynamo" else route)
        return _observe(program, compiled, module, device=device)
    options = {"precision": "fp16" if program.half else None}
    if len(set(program.sizes)) > 1:
        options["dynamic_shapes"] = [
            {at: torch.export.Dim.AUTO for at, size in enumerate(x.shape) if size == DYNAMIC}
            for x in program.input_leaves
        ]
    if route == "module":
        loaded = _archived(module, tuple(program.inputs(0)), options.get("dynamic_shapes"))
        return _observe(program, loaded.module(), module)
    make = {"compile": pumice.compile, "saved": _saved_twice, "archive": _from_archive}[route]
    with make(module, tuple(program.inputs(0)), **options) as compiled:
        return _observe(program, compiled, module)


def _saved_twice(module, examples, **options):
    with tempfile.TemporaryDirectory() as folder:
        exported, saved = Path(folder, "exported.pumice"), Path(folder, "saved.pumice")
        pumice.export(module, examples, exported, **options)
        with pumice.load(exported) as first:
            first.save(saved)
        return pumice.load(saved)


def _from_archive(module, examples, dynamic_shapes=None, **options):
    return pumice.compile(_archived(module, examples, dynamic_shapes), **options)


def _archived(module, examples, dynamic_shapes):
    try:
        return through_an_archive(torch.export.export(module, examples, dynamic_shapes=dynamic_shapes))
    except Exception as error:
        raise pumice.UnsupportedError(f"PyTorch makes no archive of it: {error}") from error


def _distance(a, b):
    if a.shape != b.shape:  # a size that depends on the data
        return torch.tensor(torch.inf)
    a, b = a.double(), b.double()
    return torch.where((a == b) | (a.isnan() & b.isnan()), 0, (a - b).abs().nan_to_num(torch.inf, torch.inf))


def _judge(program, got, wanted):
    uses = set(re.findall(r"\bb?f16\b", str(program)))
    coarsest = torch.bfloat16 if "bf16" in uses else torch.float16 if uses or program.half else torch.float32
    errors = {}
    for key, want in wanted.items():
        have = got[key]
        if (have.dim(), have.dtype) != (want.dim(), want.dtype):
            return Outcome("wrong", f"{key}: {_difference(have, want)}")
        if have.shape != want.shape:
            errors[key] = torch.inf
        elif want.numel():
            scale = want.double().nan_to_num(0, 0, 0).abs().max().clamp(min=1)
            allowed = _TOLERANCES[coarsest] * scale if want.is_floating_point() else 0
            if (error := _distance(have, want).max()) > allowed:
                errors[key] = error
    others = _perturbed_runs(program, _EPSILONS[coarsest]) if errors else []
    for key, error in errors.items():
        if error > 4 * max(_largest(_distance(other[key], wanted[key])) for other in others):
            return Outcome("wrong", f"{key}: {_difference(got[key], wanted[key])}")
    return Outcome("ill-conditioned" if errors else "right")


def _largest(distances):
    return distances.max() if distances.numel() else 0


def _difference(have, want):
    if (have.shape, have.dtype) != (want.shape, want.dtype):
        return f"{have.dtype}{list(have.shape)}, not {want.dtype}{list(want.shape)}"
    distances = _distance(have, want).flatten()
    worst, count = distances.argmax(), int((distances >= distances.max() / 10).sum())
    return f"{have.flatten()[worst]}, not {want.flatten()[worst]}; {count} of {len(distances)}"


def _perturbed_runs(program, epsilon):
    exact, rounded = {}, {}
    _in_eager(program, watch=lambda at, x: rounded.setdefault(at, x.detach().clone()))
    in_float64 = _in_eager(program, True, lambda at, x: exact.setdefault(at, x.detach().clone()))

    def add_noise(at, x):
        is_inexact = x.is_floating_point() and (
            program.half or not torch.equal(exact[at], rounded[at].double())
        )
        if _owns_memory(x) and is_inexact:
            size = x.detach().nan_to_num(0, 0, 0).abs()
            x.data.add_((size + size.mean()) * epsilon * torch.randn(x.shape))
            # Only once rounded can a result be exactly a threshold, such as zero.
            x.data.copy_(x.to(torch.float16 if program.half else rounded[at].dtype))

    # Which of several equal elements topk takes is not defined. Pumice takes the first.
    stable = r".sort(dim=\2, stable=True, descending=True)[0].narrow(\2, 0, \1)"
    by_sorting = replace(
        program, lines=[re.sub(r"\.topk\((\d), (\d)\)\[0]", stable, x) for x in program.lines]
    )
    torch.manual_seed(0)
    noisy = []
    for _ in range(_NOISY_RUNS):
        with suppress(RuntimeError, IndexError):  # sizes that depend on the data may no longer fit together
            noisy.append(_in_eager(program, True, add_noise))
    return [in_float64, _in_eager(by_sorting), _without_residues(program), *noisy]


def _without_residues(program):
    """What shrinks with the precision is zero in exact arithmetic, as is the norm of equal elements."""
    rounded = []
    _in_eager(program, watch=lambda _, x: rounded.append(x.detach().clone()))

    def drop(_, x):
        coarse = rounded.pop(0)
        if _owns_memory(x) and x.is_floating_point() and x.shape == coarse.shape:
            x.data.masked_fill_((x.abs() < 1e-6 * coarse.abs()) & coarse.isfinite(), 0)

    return _in_eager(program, True, drop)


def _owns_memory(x):
    return x._base is None and 0 not in x.stride() and x.numel() > 0
