"""Checks a command list for races, sharing no code with the runtime's own placing of barriers."""

from itertools import combinations

from pumice.vulkan import Barrier, Dispatch, Transfer


def accesses(command):
    """(first byte, end, writes) for each range that the command touches."""
    if isinstance(command, Dispatch):
        return [(*x, False) for x in command.reads] + [(*x, True) for x in command.writes]
    spans = [(command.target, True), *([(command.source, False)] if isinstance(command, Transfer) else [])]
    return [(span.address, span.address + span.size, writes) for span, writes in spans]


def footprint_of(command):
    """A stand-in with the same accesses, which keeps no memory or pipeline alive."""
    found = accesses(command)
    reads, writes = ([x[:2] for x in found if x[2] is kind] for kind in (False, True))
    return Dispatch(None, b"", (1, 1), reads, writes, getattr(command, "label", "update"))


def clash(first, second):
    return (first[2] or second[2]) and max(first[0], second[0]) < min(first[1], second[1])


def check_barriers(commands, in_place=False):
    """No two accesses may clash without a barrier between them. Two of one command may, if `in_place`."""
    unordered = []
    for position, command in enumerate([*commands, Barrier()]):
        if not isinstance(command, Barrier):
            unordered += [(position, access) for access in accesses(command)]
            continue
        for (earlier, first), (later, second) in combinations(unordered, 2):
            is_allowed = in_place and earlier == later
            assert is_allowed or not clash(first, second), f"commands {earlier} and {later} race"
        unordered = []
