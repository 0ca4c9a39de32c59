"""Runs every OpInfo entry against eager PyTorch, and writes docs/operators.md."""

import argparse
import json
import logging
import multiprocessing
import sys
import textwrap
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from copy import copy
from dataclasses import asdict
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from support import opinfo
from support.opinfo_variants import VARIANTS

import pumice

COUNTED = ("gpu", "refused", "wrong", "crashed")
FAILED = ("wrong", "crashed")
ROUTES = {"compiled": opinfo.run_entry, '"vk"': opinfo.run_on_vk}
INTRODUCTION = """# Operators

Written by `make conformance`, which runs PyTorch's own OpInfo samples through `pumice.compile` and on "vk",
and compares each result with eager PyTorch on the CPU. On "vk" it also compares float32's gradients. An entry
counts if it is deterministic, and for compiling if `torch.export` captures it. It is on the GPU if all its
samples run there wholly. A refused one runs in PyTorch with a warning, or raises `UnsupportedError` under
`fallback=False`; what it gives on that path is compared too. [Numerical operators](numerics.md) has the
limits that no sample reaches.

Integers must match exactly; floats to 1e-4 (float32), 1e-7 (float64), 4e-3 (float16) or 3e-2 (bfloat16) of
the element or of the result's mean size. A half result may instead match eager's float32 one (float64 for a
remainder, where float32 gives NaN if the quotient overflows). `topk`, `kthvalue`, `median` and `mode` may
point at any of equal elements, and a sort may be stable where it need not be. The vectors of `svd` and `eigh`
must be orthonormal, and reconstruct the matrix. A gradient may instead be up to four times as far from
float64's as eager's own is.
"""


def run(route, dtype, name, most, variant):
    torch.set_num_threads(1)
    logging.disable(logging.CRITICAL)
    outcome = ROUTES[route](name, getattr(torch, dtype), most, VARIANTS.get(variant, copy))
    if outcome.verdict in FAILED:
        print(f"{name} on {dtype}, {route}, is {outcome.verdict}: {outcome.detail[:400]}", flush=True)
    device = pumice.devices()[0]
    system = f"PyTorch {torch.__version__}, {device.name} ({device.driver})"
    return {"job": [route, dtype, name, most, variant], "system": system, "outcome": asdict(outcome)}


def results(jobs, journal):
    """Of each job. Those that the `journal` has from an earlier run are not run again, unless they failed."""
    noted = map(json.loads, journal.read_text().splitlines() if journal and journal.exists() else ())
    found = {tuple(x["job"]): x for x in noted if x["outcome"]["verdict"] not in FAILED}
    for route in ROUTES:  # each in new processes, since importing "vk" changes PyTorch
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            for done in as_completed(
                [pool.submit(run, *x) for x in jobs if x[0] == route and x not in found]
            ):
                found[tuple(result["job"])] = (result := done.result())
                if journal:
                    with journal.open("a") as file:
                        print(json.dumps(result), file=file)
    return [found[x] for x in jobs]


def wrapped(names):
    return textwrap.fill(
        ", ".join(f"`{name}`" for name in sorted(names)), 110, break_long_words=False, break_on_hyphens=False
    )


def page(outcomes, systems, options):
    samples = f"up to {options.samples} samples of each entry" if options.samples else "every sample"
    lines = [INTRODUCTION, f"{'; '.join(sorted(systems))}; {samples}.\n"]
    lines += [
        "| Route | Type | Entries | Samples | On the GPU | Refused | Wrong | Crashed |",
        "| --- " * 8 + "|",
    ]
    for (route, dtype), found in outcomes.items():
        counts = Counter(x.verdict for x in found.values())
        total, run_samples = (
            sum(counts[x] for x in COUNTED),
            sum(x.samples for x in found.values() if x.verdict in COUNTED),
        )
        cells = [
            route,
            dtype,
            total,
            run_samples,
            f"{counts['gpu']} ({counts['gpu'] / max(total, 1):.0%})",
            *(counts[x] for x in COUNTED[1:]),
        ]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    dtype = options.dtypes[0]
    for route in ROUTES:
        lines += [
            f"\n## Refused in {dtype}, {route}\n",
            "| Reason | Entries |",
            "| --- | --- |",
            *refusals(outcomes[route, dtype]),
        ]
    verdicts = {
        name: {outcomes[x, dtype][name].verdict for x in ROUTES} & set(COUNTED)
        for name in outcomes[route, dtype]
    }
    lines += [f"\n## On the GPU, in {dtype}\n", wrapped(name for name, x in verdicts.items() if x == {"gpu"})]
    return "\n".join(lines) + "\n"


def refusals(found):
    reasons = {}
    for name, outcome in found.items():
        if outcome.verdict == "refused":
            reasons.setdefault(outcome.detail.split(";")[0].split(": ")[0], []).append(name)
    return [
        f"| {reason} | {', '.join(f'`{x}`' for x in sorted(names))} |"
        for reason, names in sorted(reasons.items())
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entries", nargs="*", help="run only these, and print the page instead")
    parser.add_argument("--dtypes", nargs="+", default=["float32"])
    parser.add_argument("--samples", type=int, help="a seeded choice of at most this many for each entry")
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[2] / "docs" / "operators.md")
    parser.add_argument("--journal", type=Path, help="keep each outcome here, and go on from those it has")
    parser.add_argument("--variant", choices=VARIANTS, help="change the calls so, and print the page instead")
    options = parser.parse_args()
    if unknown := set(options.entries) - opinfo.ENTRIES.keys():
        parser.error(f"PyTorch has no entry {', '.join(sorted(unknown))}")
    names = options.entries or opinfo.ENTRIES
    settings = options.samples, options.variant
    jobs = [(x, dtype, name, *settings) for x in ROUTES for dtype in options.dtypes for name in names]
    found, outcomes = results(jobs, options.journal), {}
    for (route, dtype, name, *_), result in zip(jobs, found, strict=True):
        outcomes.setdefault((route, dtype), {})[name] = opinfo.Outcome(**result["outcome"])
    text = page(outcomes, {x["system"] for x in found}, options)
    (print if options.entries or options.variant else options.output.write_text)(text)
    return any(x["outcome"]["verdict"] in FAILED for x in found)


if __name__ == "__main__":
    sys.exit(main())
