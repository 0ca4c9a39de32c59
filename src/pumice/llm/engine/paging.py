"""The memory that all sequences' states share, and how a step's graph reaches it."""

from dataclasses import dataclass

from pumice.errors import UnsupportedError
from pumice.ir import Graph, Value, build, ops, where
from pumice.ir.symbolic import hint, product
from pumice.llm.cache import kind_of
from pumice.llm.engine.pages import PAGE_TOKENS
from pumice.llm.state import assign, new_state


@dataclass(frozen=True)
class Rows:
    """Where a step's sequences are. Each has a row in these."""

    ends: Value
    """Their lengths after the step."""
    slots: Value
    """Negative for a row that is padding, and writes nothing."""
    pages: Value


class Pool:
    """One of the cache's tensors, for all sequences.

    Keys and values are `[heads, positions, width]`. A last position holds zeros, and stands for every place
    past a sequence's end. So no kernel reads what an earlier sequence left, not even to mask it.
    """

    def __init__(self, given: Value, slots: int, pages: int) -> None:
        """`given` is the captured step's input."""
        self.kind, self.shape = kind_of(given), (1, *map(hint, given.shape[1:]))
        self.holds_keys = self.kind in ("cache", "rings") and given.rank == 4
        if self.holds_keys:
            _, heads, places, width = self.shape
            self._zeros = pages * PAGE_TOKENS if self.kind == "cache" else slots * places
            self.state = new_state("pool", given.dtype, heads, self._zeros + 1, width)
        else:
            self.state = new_state("pool", given.dtype, slots, *self.shape[1:])

    @property
    def nbytes(self) -> int:
        return hint(product(self.state.shape)) * self.state.dtype.itemsize

    def read(self, rows: Rows, batch: tuple[int, ...]) -> Value:
        """Each row's tensor, as the captured step takes it."""
        shape = (*batch, *self.shape)
        if not self.holds_keys:
            # Stored, or the write would have to wait for a copy of the whole pool.
            return build.copy(build.gather(self.state, self._by_slot(rows, len(shape)), shape))
        positions = build.reshape(self._positions(rows), (*batch, 1, 1, shape[-2], 1))
        lookup = ops.Gather((len(shape) - 3, None, len(shape) - 1), wraps=False, is_paged=True)
        return Value(lookup, [self.state, positions], self.state.dtype, shape)

    def with_rows(self, rows: Rows, new: Value) -> Value:
        """The pool with each row's state replaced, for one that holds no keys."""
        is_real = _for_each_row(rows.slots >= 0, new.rank)
        return build.scatter(self.state, self._by_slot(rows, new.rank), new, distinct=True, enabled=is_real)

    def assigned(self, written: Value) -> Value:
        """Keeps what `with_rows` gave, or what the step made of the keys, after `write_through`."""
        if self.holds_keys and not _is_paged(written):
            raise UnsupportedError("its step does more to the cache than append to it")
        return assign(self.state, written.operands[0] if self.holds_keys else written)

    def _by_slot(self, rows: Rows, rank: int) -> list[int | Value]:
        slots = _for_each_row(where(rows.slots < 0, 0, rows.slots), rank)
        return [slots, *range(rank - self.state.rank + 1, rank)]

    def _positions(self, rows: Rows) -> Value:
        count, length = rows.slots.shape[0], self.shape[2]
        places = build.iota((count, length), 1)
        if self.kind == "cache":
            firsts = build.unsqueeze(rows.pages, 2) * PAGE_TOKENS
            whole = firsts + build.iota((1, 1, PAGE_TOKENS), 2)
            positions = build.narrow(
                build.reshape(whole, (count, whole.shape[1] * PAGE_TOKENS)), 1, 0, length
            )
        else:
            positions = rows.slots * length + places
        return where((places < rows.ends) & (rows.slots >= 0), positions, self._zeros)


def write_through(graph: Graph) -> Graph:
    """Keys that are appended to what was read from a pool go to the pool instead, which is then read."""

    def rule(_: Value, value: Value) -> Value:
        if not (isinstance(value.op, ops.Scatter) and _is_paged(value.operands[0])):
            return value
        (read, new, enabled, *lookups), along = value.operands, value.rank - 2
        appends = (*range(along), None, along + 1)
        if (value.op.sources, value.op.kind, enabled.op) != (appends, None, ops.Fill(True)):
            return value
        pool, positions = read.operands
        places = build.broadcast(lookups[0], (*positions.shape[:along], new.shape[along], 1))
        targets = build.gather(positions, build.along(positions, along, places), places.shape)
        is_real = targets < pool.shape[1] - 1
        written = build.scatter(pool, [along - 1, targets, along + 1], new, distinct=True, enabled=is_real)
        return Value(read.op, [written, positions], value.dtype, value.shape)

    return graph.rewrite(rule)


def _is_paged(value: Value) -> bool:
    return isinstance(value.op, ops.Gather) and value.op.is_paged


def _for_each_row(column: Value, rank: int) -> Value:
    return build.reshape(column, (column.shape[0], *[1] * (rank - 1)))
