"""Checks a command list for races, sharing no code with the runtime's own placing of barriers."""

from itertools import combinations

from pumice.vulkan import Barrier, Dispatch, Transfer


def accesses(command):
    """(first byte, end, writes) for each range that the command touches."""
    if isinstance(command, Dispatch):
        return [(r.start, r.stop, False) for r in command.reads] + [
            (r.start, r.stop, True) for r in command.writes
        ]
    spans = [(command.target, True), *([(command.source, False)] if isinstance(command, Transfer) else [])]
    return [(span.address, span.address + span.size, writes) for span, writes in spans]


def clash(first, second):
    return (first[2] or second[2]) and max(first[0], second[0]) < min(first[1], second[1])


def check_barriers(commands):
    """No two accesses may clash without a barrier between them, not even two of one command."""
    unordered = []
    for position, command in enumerate([*commands, Barrier()]):
        if not isinstance(command, Barrier):
            unordered += [(position, access) for access in accesses(command)]
            continue
        for (earlier, first), (later, second) in combinations(unordered, 2):
            assert not clash(first, second), f"commands {earlier} and {later} race"
        unordered = []
