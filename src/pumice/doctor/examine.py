"""Runs one check, and says what came of it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from pumice import lowering
from pumice.doctor.case import Case, Expectation
from pumice.doctor.privacy import anonymous
from pumice.ir import Array
from pumice.vulkan import Device
from pumice.vulkan.instance import validation_messages


@dataclass
class Outcome:
    error: float | None = None
    """The greatest, relative to an element's size plus the mean size of all. None if nothing was computed."""
    seconds: float = 0.0
    kernels: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def examine(check: Callable[[Case], None], device: Device) -> Outcome:
    outcome, start, heard = Outcome(), time.perf_counter(), len(validation_messages)
    try:
        check(case := Case())
        compute = lowering.lower(case.graph(), device)
        outcome.kernels = sorted({node.kernel.name for node in compute.execute_nodes})
        on_device = [False] * len(case.expectations)
        results = compute.execute(list(case.inputs.values()), case.sizes, on_device, waits=True)
        for expected, result in zip(case.expectations, results, strict=True):
            _compare(np.asarray(result), expected, outcome)
    except Exception as error:  # whatever it is, it belongs in the report, and the other checks must run
        outcome.problems.append(f"{type(error).__name__}: {error}")
    outcome.problems += validation_messages[heard:]
    outcome.problems = [anonymous(" ".join(problem.split())) for problem in outcome.problems]
    outcome.seconds = time.perf_counter() - start
    return outcome


def _compare(result: Array, expected: Expectation, outcome: Outcome) -> None:
    if result.shape != expected.array.shape:
        outcome.problems.append(f"{expected.label}: the shape is {result.shape}, not {expected.array.shape}")
        return
    got, wanted = result.astype(np.float64), expected.array.astype(np.float64)
    with np.errstate(all="ignore"):
        errors = abs(got - wanted) / (abs(wanted) + abs(np.where(np.isfinite(wanted), wanted, 0)).mean())
    same = (result == expected.array) | np.isnan(got) & np.isnan(wanted)  # float64 would round an int64
    errors = np.where(same, 0, np.where(np.isnan(errors), np.inf, errors))
    wrong = errors > expected.tolerance if expected.tolerance else ~same
    outcome.error = max(outcome.error or 0.0, float(errors.max()))
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0].tolist())
        outcome.problems.append(
            f"{expected.label}: {wrong.sum()} of {wrong.size} elements are wrong; "
            f"{list(first)} is {result[first]}, not {expected.array[first]}"
        )
