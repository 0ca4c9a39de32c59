"""Barriers, only between commands that touch the same memory."""

from collections.abc import Iterable, Sequence

from pumice.vulkan import Barrier, Command, Dispatch, Span, Transfer, Update


def with_barriers(commands: Iterable[Dispatch | Transfer | Update]) -> list[Command]:
    ordered: list[Command] = []
    read: list[range] = []
    written: list[range] = []
    for command in commands:
        reads, writes = _footprint(command)
        if _overlap([*reads, *writes], written) or _overlap(writes, read):
            ordered.append(Barrier())
            read, written = [], []
        ordered.append(command)
        read += reads
        written += writes
    return ordered


def addresses(span: Span) -> range:
    return range(span.address, span.address + span.size)


def _footprint(command: Dispatch | Transfer | Update) -> tuple[Sequence[range], Sequence[range]]:
    if isinstance(command, Dispatch):
        return command.reads, command.writes
    return [addresses(command.source)] if isinstance(command, Transfer) else [], [addresses(command.target)]


def _overlap(some: Sequence[range], others: Sequence[range]) -> bool:
    return any(a.start < b.stop and b.start < a.stop for a in some for b in others)
