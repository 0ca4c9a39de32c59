"""A finished kernel, and how to pass it its arguments."""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, IntEnum, auto

PUSH_BYTES = 128
"""The push constants that every device has."""
PARAMETER_BYTES = PUSH_BYTES - 4
"""The last word is the number of the first workgroup, so that a grid can be dispatched in parts.

`vkCmdDispatchBase` would need a pipeline flag, and gave wrong results on NVIDIA beside pipelines without it.
"""


class Source(Enum):
    """What a parameter holds."""

    ADDRESS = auto()  # where the buffer numbered `key` is
    SLOT = auto()  # where that address is kept, so that it can change without a new recording
    BYTES = auto()  # that buffer's length
    INTEGER = auto()  # whatever `key` means to the caller
    FAULTS = auto()  # where the fault words are


class Fault(IntEnum):
    """The fault words. A kernel sets one to 1 and carries on without the access."""

    INDEX = 0
    BOUNDS = 1
    ZERO_DIVISION = 2
    ASSERTION = 3
    LOOP_CUT_SHORT = 4
    SINGULAR = 5
    NOT_POSITIVE_DEFINITE = 6
    NOT_CONVERGED = 7


@dataclass(frozen=True)
class Parameter:
    source: Source
    key: Hashable = None

    @property
    def size(self) -> int:
        return 4 if self.source in (Source.BYTES, Source.INTEGER) else 8


@dataclass(frozen=True)
class Binary:
    """Parameters are packed in order. If any are `overflow`, the address of their block is pushed first."""

    name: str
    code: bytes
    subgroup_size: int | None
    pushed: tuple[Parameter, ...]
    overflow: tuple[Parameter, ...]
    reads: frozenset[int]
    writes: frozenset[int]

    @property
    def may_fault(self) -> bool:
        return Parameter(Source.FAULTS) in (*self.pushed, *self.overflow)
