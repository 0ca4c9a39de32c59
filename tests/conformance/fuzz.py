"""Runs random programs through Pumice, and prints each one whose results are not eager PyTorch's."""

import argparse
import faulthandler
import logging
import multiprocessing
import os
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
from support.fuzzing.builder import random_program
from support.fuzzing.judging import FAILURES, ROUTES, attempt
from support.fuzzing.shrinking import shrink


def start_worker():
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    faulthandler.enable()
    torch.set_num_threads(1)


def run(route, seed, shrink_seconds, uncommon=False):
    program = random_program(seed, route, uncommon)
    outcome = attempt(program, route)
    if outcome.verdict in FAILURES:
        program, outcome = shrink(program, route, outcome, shrink_seconds)
        print(f"{route} {seed}: {outcome.verdict.upper()}: {outcome.why}\n{program}", flush=True)
    elif outcome.why:
        print(f"{route} {seed}: {outcome.verdict}: {outcome.why}", flush=True)
    return route, outcome.verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=ROUTES)
    parser.add_argument("--seeds", default="0:40", help="A:B, without B")
    parser.add_argument("--uncommon", action="store_true", help="also draw on uncommon_lines.py")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--shrink", type=float, default=30, help="seconds to spend on each failure")
    settings = parser.parse_args()
    seeds, tallies = range(*map(int, settings.seeds.split(":"))), {x: Counter() for x in settings.routes}
    with ProcessPoolExecutor(settings.jobs, multiprocessing.get_context("spawn"), start_worker) as pool:
        runs = [
            pool.submit(run, route, seed, settings.shrink, settings.uncommon)
            for seed in seeds
            for route in settings.routes
        ]
        for done in as_completed(runs):
            route, verdict = done.result()
            tallies[route][verdict] += 1
    for route, tally in tallies.items():
        print(f"{route}: {tally.total()} programs, {', '.join(f'{n} {x}' for x, n in tally.most_common())}")
    return int(any(tally[verdict] for tally in tallies.values() for verdict in FAILURES))


if __name__ == "__main__":
    sys.exit(main())
