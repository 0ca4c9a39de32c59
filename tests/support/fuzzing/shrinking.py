"""Cuts a failing program down to a small one that fails in the same way."""

import re
import time
from dataclasses import replace

from support.fuzzing.judging import attempt


def shrink(program, route, outcome, seconds):
    deadline = time.monotonic() + seconds

    def take(smaller):
        nonlocal program, outcome
        if time.monotonic() > deadline or not smaller.outputs or smaller == program:
            return False
        found = attempt(smaller := _without_unused_leaves(smaller), route)
        if found.verdict != outcome.verdict or (
            found.verdict != "wrong" and found.why[:25] != outcome.why[:25]
        ):
            return False
        program, outcome = smaller, found
        return True

    blamed_first = sorted(set(program.outputs), key=lambda name: f"({name})" not in outcome.why)
    any(take(replace(program, outputs=[name])) for name in blamed_first)
    take(_without_lines(program, _dead_lines(program)))
    take(replace(program, last_layout=None))
    take(replace(program, sizes=program.sizes[:1], last_layout=None))
    take(replace(program, grad=False))
    for at in reversed(range(len(program.lines))):
        if at < len(program.lines) and not take(_without_lines(program, {at})):
            take(_bypassing(program, at))
    take(replace(program, leaves=[replace(x, layout="dense") for x in program.leaves]))
    return program, outcome


def _made_by(line):
    return next(iter(re.findall(r"^(v\d+) = ", line)), None)


def _dead_lines(program):
    needed, dead = set(program.outputs), set()
    for at, line in reversed(list(enumerate(program.lines))):
        if _made_by(line) in (*needed, None):
            needed |= set(re.findall(r"v\d+", line))
        else:
            dead.add(at)
    return dead


def _without_lines(program, gone):
    """And without all that needs them."""
    lines, lost = [], set()
    for at, line in enumerate(program.lines):
        if at in gone or lost & set(re.findall(r"v\d+", line)):
            lost.add(_made_by(line))
        else:
            lines.append(line)
    return replace(program, lines=lines, outputs=[x for x in program.outputs if x not in lost])


def _bypassing(program, at):
    """What read that line's result reads its first operand instead."""
    made, names = _made_by(program.lines[at]), re.findall(r"\b(?:v\d+|[xwb]\d{3,})\b", program.lines[at])
    if made is None or len(names) < 2:
        return program
    lines, outputs = (
        [re.sub(rf"\b{made}\b", names[1], text) for text in texts]
        for texts in (program.lines[:at] + program.lines[at + 1 :], program.outputs)
    )
    return replace(program, lines=lines, outputs=outputs)


def _without_unused_leaves(program):
    text = " ".join(program.lines + program.outputs)
    leaves = [x for x in program.leaves if re.search(rf"\b{x.name}\b", text)]
    has_input = any(x.kind == "input" for x in leaves)
    return replace(program, leaves=leaves if has_input else [program.input_leaves[0], *leaves])
