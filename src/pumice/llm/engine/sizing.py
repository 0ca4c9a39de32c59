"""How many sequences run at once, and how many pages they share."""

from bisect import bisect_right
from typing import NamedTuple

from pumice.archive import Entry
from pumice.execution.executable import Executable
from pumice.execution.oversize import limit_of
from pumice.llm.cache import Shapes
from pumice.llm.engine.pages import pages_for
from pumice.llm.engine.paging import Pool


class CacheSize(NamedTuple):
    slots: int
    pages: int


def pools_of(entry: Entry, size: CacheSize) -> list[Pool]:
    return [Pool(x, *size) for x in entry.graph.inputs[5:]]


def cache_size(executable: Executable, entry: Entry, sequences: int, tokens: int | None) -> CacheSize:
    """At most that, within half of the free memory, but always enough for one text of the full length.

    States that are not paged get half of the share at most. No pool outgrows a buffer.
    """
    share, limit = sum(x.room() for x in executable.budgets) // 2, limit_of(executable.budgets, {})
    one_text = pages_for(Shapes.of(entry).capacity)

    def exceeds(size: CacheSize, nbytes: int) -> bool:
        pools = pools_of(entry, size)
        return sum(x.nbytes for x in pools) > nbytes or any(limit.refuses(x.state.type) for x in pools)

    more = range(2, sequences + 1)
    slots = 1 + bisect_right(more, False, key=lambda count: exceeds(CacheSize(count, 0), share // 2))
    wanted = slots * one_text if tokens is None else min(pages_for(tokens), slots * one_text)
    more = range(one_text + 1, wanted + 1)
    pages = one_text + bisect_right(more, False, key=lambda count: exceeds(CacheSize(slots, count), share))
    return CacheSize(slots, pages)
