"""The list of kernel algorithms. Fusion, layout, code generation and tuning know them only through it."""

import importlib
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from pumice.ir import Order, Value, ops
from pumice.kernels.operands import Loader, Result, Storer
from pumice.kernels.tensor_kernel import TensorKernel
from pumice.kernels.vectors import Vector
from pumice.spirv import Capabilities

Primitive = TypeVar("Primitive", bound=ops.Op)
Config = TypeVar("Config")
A = TypeVar("A", bound="type[Algorithm[Any, Any]]")


@dataclass(frozen=True)
class Problem(Generic[Primitive]):
    """One kernel's work, once fusion and layouts are settled."""

    op: Primitive
    core: tuple[Value, ...]
    """The primitive, then any that fusion put beside it: a paired one, or more reductions of its rows."""
    loader: Callable[[Value], Loader]
    pin: Callable[[Value, Vector], None]
    """Hands over a core value that the kernel has computed, for later loaders and the storer to read."""
    results: tuple[Result, ...]
    """Reductions over the same rows may have several. Any other primitive has one, after its prologue's."""
    prologue: tuple[Value, ...] = ()
    """The cores behind `Algorithm.prologue_operands`. Reductions must be pinned before those are read. A
    scatter must be carried out, and reads as what its target held before.
    """

    @property
    def store(self) -> Storer:
        """Takes the core's last value."""
        return self.results[-1].store

    @property
    def value(self) -> Value:
        return self.core[0]

    @property
    def operands(self) -> list[Loader]:
        return [self.loader(operand) for operand in self.value.operands]


@dataclass(frozen=True)
class Layouts:
    """Orders of axes in memory. They are requests: a kernel must be right with any."""

    result: Order | None = None
    """None follows the first operand."""
    operands: Mapping[int, Order] = field(default_factory=dict)
    """By position. A weight is prepacked in this order, once."""
    viewed: Mapping[int, Order] = field(default_factory=dict)
    """By position: the order for the tensor of which that operand is a view."""
    writes_row_major: bool = False
    """It can write that order as fast, which spares a result that only the caller reads a transpose."""


class Algorithm(Generic[Primitive, Config]):
    """One way to compute a primitive. Only `emit` and `configs` have no default."""

    def supports(self, value: Value, device: Capabilities) -> bool:
        return True

    def priority(self, value: Value) -> int:
        """The highest goes first. Costs are compared only between algorithms of equal priority."""
        return 0

    def layouts(self, value: Value) -> Layouts:
        return Layouts()

    def rereads(self, value: Value, position: int) -> bool:
        """Whether it loads that operand's elements many times, so that fusion should store it first."""
        return True

    def can_pair(self, value: Value) -> bool:
        """Whether one kernel can compute `value` and a like primitive with the same first operand."""
        return False

    def prologue_operands(
        self, value: Value, producers: Sequence[tuple[Value, ...]], device: Capabilities
    ) -> tuple[int, ...]:
        """The operands, all or none, that its kernel would compute itself rather than wait for a dispatch.

        `producers` has for each operand the core that computes it, which is empty if there is none.
        """
        return ()

    def wants_fragment_layouts(self, value: Value, device: Capabilities) -> bool:
        """Whether lowering should probe them before it asks for `configs`."""
        return False

    def configs(self, problem: Problem[Primitive], device: Capabilities) -> Iterable[Config]:
        """Those that fit the device, if any suit the layouts. Of equal costs, the earlier goes first."""
        raise NotImplementedError

    def cost(self, problem: Problem[Primitive], config: Config, device: Capabilities) -> float:
        """Estimated nanoseconds."""
        return 0

    def emit(self, k: TensorKernel, problem: Problem[Primitive], config: Config) -> None:
        raise NotImplementedError


class FixedAlgorithm(Algorithm[Primitive, None]):
    """An algorithm with nothing to configure."""

    def configs(self, problem: Problem[Primitive], device: Capabilities) -> Iterable[None]:
        return [None]


class Candidate(NamedTuple):
    algorithm: Algorithm[Any, Any]
    config: Any


class Stage(Enum):
    """Lowering applies expansions stage by stage, so each stage sees what the earlier ones made."""

    UNFUSE = auto()  # a fused primitive that no algorithm supports becomes its parts
    SPLIT = auto()  # a primitive becomes several kernels, which fill the device better
    SHORTEN_LOOPS = auto()  # only where the driver limits the iterations of a loop


Expansion: TypeAlias = Callable[[Value, Capabilities], Value]
"""Returns other primitives that compute the same value, or the value itself."""

_algorithms: dict[type[ops.Op], list[Algorithm[Any, Any]]] = defaultdict(list)
_expansions: dict[tuple[type[ops.Op], Stage], Expansion] = {}


def algorithm(primitive: type[ops.Op]) -> Callable[[A], A]:
    """Registers a class. All modules under `pumice.kernels` are imported, so nothing else has to name it."""

    def register(kind: A) -> A:
        _algorithms[primitive].append(kind())
        return kind

    return register


def expands(primitive: type[ops.Op], stage: Stage) -> Callable[[Expansion], Expansion]:
    def register(expansion: Expansion) -> Expansion:
        _expansions[primitive, stage] = expansion
        return expansion

    return register


def algorithms() -> Mapping[type[ops.Op], list[Algorithm[Any, Any]]]:
    _import_all()
    return _algorithms


def expanded(value: Value, stage: Stage, device: Capabilities) -> Value:
    _import_all()
    expansion = _expansions.get((type(value.op), stage))
    return value if expansion is None else expansion(value, device)


def supporting(value: Value, device: Capabilities) -> list[Algorithm[Any, Any]]:
    """By falling priority. There are none for elementwise work and views, which are fused into others."""
    able = [x for x in algorithms().get(type(value.op), ()) if x.supports(value, device)]
    return sorted(able, key=lambda x: -x.priority(value))


def candidates(problem: Problem[Any], device: Capabilities) -> list[Candidate]:
    """The likeliest to be fastest first: by priority, and then by cost."""

    def rank(candidate: Candidate) -> tuple[int, float]:
        chosen, config = candidate
        return -chosen.priority(problem.value), chosen.cost(problem, config, device)

    # Only the first was asked about the prologue.
    able = supporting(problem.value, device)[: 1 if problem.prologue else None]
    return sorted((Candidate(x, config) for x in able for config in x.configs(problem, device)), key=rank)


@cache
def _import_all() -> None:
    for module in pkgutil.walk_packages([str(Path(__file__).parent)], f"{__package__}."):
        importlib.import_module(module.name)
