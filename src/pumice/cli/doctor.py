"""`pumice doctor`."""

import warnings
from dataclasses import asdict
from typing import Any

import typer

from pumice.cli import options
from pumice.doctor import CHECKS, Outcome, device_facts, examine, system_facts
from pumice.doctor.privacy import anonymous
from pumice.errors import PumiceError
from pumice.vulkan import Device, open_device


def doctor(device: options.DeviceOption = None, as_json: options.AsJson = False) -> None:
    """Check each family of kernels on a device against NumPy, and print a report for a bug ticket.

    It needs no PyTorch. The exit status is 1 if a check fails or there is no device.

    \b
    Example:
      pumice doctor --device 1
    """
    facts, opened, problem = system_facts(), None, None
    try:
        facts |= device_facts(device)
        with warnings.catch_warnings(action="ignore"):  # they name this file, and the report has the kind
            opened = open_device(device)
    except PumiceError as error:
        problem = anonymous(str(error))
    if not as_json:
        _print_facts(facts)
    outcomes = {} if opened is None else _examine_all(opened, aloud=not as_json)
    failed = [name for name, outcome in outcomes.items() if outcome.problems]
    if failed:
        problem = f"{len(failed)} of {len(outcomes)} checks failed: {'; '.join(failed)}"
    if as_json:
        checks = {name: {"passed": not x.problems, **asdict(x)} for name, x in outcomes.items()}
        options.print_json({**facts, "checks": checks, "passed": problem is None, "problem": problem})
    else:
        seconds = sum(outcome.seconds for outcome in outcomes.values())
        print(f"\n{problem or f'All {len(outcomes)} checks passed in {seconds:.1f} s.'}")
    if problem is not None:
        raise typer.Exit(1)


def _print_facts(facts: dict[str, dict[str, Any]]) -> None:
    for section, entries in facts.items():
        print(section.capitalize())
        for name, fact in entries.items():
            shown = ", ".join(map(str, fact)) or None if isinstance(fact, list) else fact
            print(f"  {name:31} {'none' if shown is None else shown}")


def _examine_all(device: Device, aloud: bool) -> dict[str, Outcome]:
    """Each name comes out before its check runs, so that the last line says what crashed a driver."""
    outcomes = {}
    if aloud:
        print("Checks")
    for name, check in CHECKS.items():
        if aloud:
            print(f"  {name:31} ", end="", flush=True)
        outcomes[name] = outcome = examine(check, device)
        if aloud:
            error = "-" if outcome.error is None else f"{outcome.error:.1e}"
            print(f"{'FAILED' if outcome.problems else 'ok':6}  error {error:7}  {outcome.seconds:5.2f} s")
            for problem in outcome.problems:
                print(f"    {problem}")
    return outcomes
