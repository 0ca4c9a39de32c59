"""What a model keeps of the text so far, and how much of that a later text can use.

A step's inputs from the sixth on are the cache. Their names begin with their kind:

- `cache` has a slot for every place, so it can go back to any length.
- `rings` keep a window and one step, so they can go back by one step.
- `recurrent` states cannot go back at all, but to a checkpoint.
- `reach`, which comes with either of those, is the greatest length since the last step from length zero.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from pumice.archive import Entry
from pumice.errors import FormatError
from pumice.execution.executable import Executable
from pumice.ir import Array, Value, ops
from pumice.ir.symbolic import bounds, hint, product
from pumice.ir.weight import Weight
from pumice.llm.state import new_state, weight_of

_MOST_AT_ONCE = 512
_AFTER_CHECKPOINT = 8


@dataclass(frozen=True)
class Shapes:
    """What `integrations.causal_lm.capture_step` made, as read off its graph."""

    capacity: int
    vocabulary: int
    cache_bytes: int
    """For one sequence."""
    most_at_once: int
    """The most tokens that one step takes."""
    most_rewound: int
    """How far back from the greatest length so far a step may begin."""

    def can_rewind(self, count: int) -> bool:
        """Whether the last `count` tokens that a step took can be taken back, by lowering the length."""
        return count <= self.most_rewound

    @staticmethod
    def of(entry: Entry) -> "Shapes":
        try:
            (ids, _, valid, _, _, *cache), (logits, *written) = entry.graph.inputs, entry.graph.outputs
            capacity, vocabulary, kinds = valid.shape[1], logits.shape[2], set(map(kind_of, cache))
            is_whole = len(written) >= len(cache) and ("reach" in kinds) == bool(
                kinds & {"rings", "recurrent"}
            )
            if isinstance(capacity, int) and isinstance(vocabulary, int) and is_whole:
                nbytes = sum(hint(product(x.shape[1:])) * x.dtype.itemsize for x in cache)
                at_once = max(int(min(_MOST_AT_ONCE, capacity, bounds(ids.shape[1])[1])), 1)
                rewound = 0 if "recurrent" in kinds else at_once if "rings" in kinds else capacity
                return Shapes(capacity, vocabulary, nbytes, at_once, rewound)
        except (IndexError, ValueError):
            pass
        raise FormatError("its graph is not a language model's step")


def cache_states(entry: Entry, batch: int) -> list[Value]:
    return [new_state("cache", x.dtype, batch, *map(hint, x.shape[1:])) for x in entry.graph.inputs[5:]]


def kind_of(given: Value) -> str:
    return given.op.name.partition("_")[0] if isinstance(given.op, ops.Input) else ""


class Cache:
    """For one batch size. Texts are `[batch, tokens]`, with -1 for padding."""

    def __init__(self, executable: Executable, entry: Entry, batch: int) -> None:
        self._executable, self._shapes = executable, Shapes.of(entry)
        self.states = cache_states(entry, batch)
        kinds = dict(zip(map(weight_of, self.states), map(kind_of, entry.graph.inputs[5:]), strict=True))
        self._reach = [weight for weight, kind in kinds.items() if kind == "reach"]
        self._overwritten = [weight for weight, kind in kinds.items() if kind != "cache"]
        self._text = np.empty((batch, 0), np.int64)
        self._checkpoint: tuple[int, Mapping[Weight, Weight]] = (0, {})
        """A length, and what later steps overwrite as it was there."""

    def resume(self, text: Array, most: int) -> int:
        """Gets ready to go on with `text`. Gives how many of its tokens, up to `most`, it holds already."""
        length = min(self._text.shape[1], text.shape[1], most)
        kept = int((self._text[:, :length] == text[:, :length]).all(0).cumprod().sum())
        known, self._text = self._text, self._text[:, :0]  # in case of an interruption
        if self._checkpoint[0] > kept:
            self._checkpoint = (0, {})
        if kept and self._reach:
            # The device knows, however the last call ended.
            reach = int(self._executable.snapshot(self._reach)[self._reach[0]].array.max())
            if self._shapes.can_rewind(reach - kept):
                kept = min(kept, reach)
            else:
                kept, contents = self._checkpoint
                self._executable.restore(contents)
        self._text = known[:, :kept]
        return kept

    def chunks(self, start: int, end: int) -> Iterator[int]:
        """How many tokens each step of a prompt takes. A step must be queued before the next is asked for.

        A recurrent model gets a checkpoint near the end. The next turn of a chat goes on from there if it
        does not repeat the reply exactly, or drops the tokens that prompted it.
        """
        pause, most = end - _AFTER_CHECKPOINT, self._shapes.most_at_once
        if pause > start and not self._shapes.can_rewind(1):
            yield from (min(most, pause - done) for done in range(start, pause, most))
            self._checkpoint, start = (pause, self._executable.snapshot(self._overwritten)), pause
        yield from (min(most, end - done) for done in range(start, end, most))

    def note(self, text: Array, written: int) -> None:
        """Steps have taken in `text`. Those queued so far reach up to the place `written`."""
        self._text = text[:, :written]

    def clear(self) -> None:
        """A NaN in the cache would spoil later results, even from a place that is masked."""
        self._text = self._text[:, :0]
        self._executable.restore({weight: weight for weight in map(weight_of, self.states)})
