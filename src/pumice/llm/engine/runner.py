"""The engine's entry points on the device. All are compiled at the start."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from pumice.archive import Entry
from pumice.execution.entry_point import EntryPoint
from pumice.execution.executable import Executable
from pumice.ir import DType, Graph
from pumice.ir.symbolic import Sizes, symbol
from pumice.llm.cache import Shapes
from pumice.llm.engine.pages import pages_for
from pumice.llm.engine.sampler import RowSampler
from pumice.llm.engine.scheduler import Batch
from pumice.llm.engine.sizing import CacheSize, pools_of
from pumice.llm.engine.steps import paged_step
from pumice.llm.state import new_state
from pumice.llm.steps import COUNT, compile_step

_SHORT_PROMPT = 128
"""It has a step of its own, since tiles that suit a whole chunk would leave most cores idle."""


class Runner:
    def __init__(
        self, executable: Executable, entry: Entry, trusted: bool, size: CacheSize, batch_sizes: Sequence[int]
    ) -> None:
        """A decoding step is padded to the next of the `batch_sizes`."""
        self.executable, self.shapes, self.size = executable, Shapes.of(entry), size
        pools, most = pools_of(entry, size), self.shapes.most_at_once
        self.is_all_paged = all(x.holds_keys and x.kind == "cache" for x in pools)
        logits = new_state("logits", DType.FLOAT32, size.slots, self.shapes.vocabulary)
        names: list[Hashable] = []

        def compile(step: Hashable, graph: Graph, sizes: Sizes) -> EntryPoint:
            compiled = compile_step(executable, name := (logits.op, step), graph, sizes, trusted)
            names.append(name)
            return compiled

        try:
            counts = sorted({size.slots, *(x for x in batch_sizes if x < size.slots)}, reverse=True)
            self._decode = {x: compile(x, paged_step(entry, pools, logits, x, 1), {}) for x in counts}
            has_short = most > _SHORT_PROMPT and not executable.device.capabilities.software
            self._prefill = {
                x: compile(
                    ("prefill", x), paged_step(entry, pools, logits, 1, symbol(COUNT, 1, x, x)), {COUNT: x}
                )
                for x in [most, *[_SHORT_PROMPT] * has_short]
            }
            self.sampler = RowSampler(logits, compile)
        except BaseException:
            executable.remove(names)
            raise

    def forward(self, batch: Batch[Any]) -> int:
        """Queues the model's step. Gives its rows, with padding."""
        sequences, count = batch.sequences, batch.count
        if sequences[0].is_decoding:
            rows = min(x for x in self._decode if x >= len(sequences))
            step, sizes = self._decode[rows], {}
        else:
            rows, step, sizes = 1, self._prefill[min(x for x in self._prefill if x >= count)], {COUNT: count}
        tokens, lengths = np.zeros((rows, count), np.int32), np.zeros((rows, 1), np.int32)
        slots, pages = (
            np.full((rows, 1), -1, np.int32),
            np.zeros((rows, pages_for(self.shapes.capacity)), np.int32),
        )
        for row, x in enumerate(sequences):
            tokens[row], lengths[row], slots[row] = (
                x.tokens[x.computed : x.computed + count],
                x.computed,
                x.slot,
            )
            pages[row, : len(x.pages)] = x.pages
        step.run([tokens, lengths, slots, pages], sizes, on_device=True)
        return rows
