"""The graphs that a language model replays. They take no arguments: all they need is state on the GPU."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pumice.archive import Entry
from pumice.errors import FormatError, UnsupportedError
from pumice.ir import DType, Graph, Origin, Size, Value, as_value, build, fill, ops, where
from pumice.ir.graph import attribute
from pumice.ir.symbolic import evaluate, hint, product, substitute, symbol
from pumice.ir.weight import Weight, zeros
from pumice.llm import sampling
from pumice.passes.simplify import simplify
from pumice.passes.specialize import sizes_for, specialize

COUNT = "s0"
"""The symbol for how many tokens a step takes."""
_MOST_AT_ONCE = 512


class Sampler(NamedTuple):
    """What shapes the graph. The other settings are state."""

    random: bool
    penalizes: bool


@dataclass(frozen=True)
class Shapes:
    """What `integrations.causal_lm.capture_step` made, as read off its graph."""

    capacity: int
    vocabulary: int
    cache_bytes: int
    """For one sequence."""

    @staticmethod
    def of(entry: Entry) -> "Shapes":
        try:
            (_, _, valid, _, _, *cache), (logits, *written) = entry.graph.inputs, entry.graph.outputs
            capacity, vocabulary = valid.shape[1], logits.shape[2]
            if isinstance(capacity, int) and isinstance(vocabulary, int) and len(written) >= len(cache):
                return Shapes(
                    capacity, vocabulary, sum(hint(product(x.shape[1:])) * x.dtype.itemsize for x in cache)
                )
        except (IndexError, ValueError):
            pass
        raise FormatError("its graph is not a language model's step")


class Steps:
    """For one batch size. A step reads its tokens from `tokens` at `length`, which it then advances."""

    def __init__(self, entry: Entry, batch: int) -> None:
        self._graph, self._shapes, self.batch = entry.graph, Shapes.of(entry), batch
        capacity, self._guards = self._shapes.capacity, entry.signature.guards
        self.most_at_once = min(_MOST_AT_ONCE, capacity)
        self.length, self.top_k = _state("length", DType.INT32), _state("top_k", DType.INT32)
        self.tokens, self.positions, self.chosen = (
            _state(name, DType.INT32, batch, capacity) for name in ("tokens", "positions", "chosen")
        )
        self.valid = _state("valid", DType.BOOL, batch, capacity)
        self.left_padding = _state("left padding", DType.INT32, batch, 1)
        self.uniforms = _state("uniforms", DType.FLOAT32, batch, capacity)
        self.numbers = _state("temperature, top_p and penalty", DType.FLOAT32, 3)
        self._logits = _state("logits", DType.FLOAT32, batch, self._shapes.vocabulary)
        self.cache = [
            _state("cache", x.dtype, batch, *map(hint, x.shape[1:])) for x in entry.graph.inputs[5:]
        ]

    def prefill(self) -> Graph:
        count = symbol(COUNT, 1, self.most_at_once, self.most_at_once)
        logits, effects = self._forward(count, build.reshape(as_value(count - 1, DType.INT64), [1]))
        return _finished([_assign(self._logits, build.reshape(logits, self._logits.shape)), *effects])

    def score(self) -> Graph:
        count = symbol(COUNT, 1, self.most_at_once, self.most_at_once)
        logits, effects = self._forward(count, build.iota([count], 0, DType.INT64))
        return _finished([logits, *effects])

    def first_choice(self, sampler: Sampler) -> Graph:
        return _finished(self._choose(sampler, self._logits, self.length))

    def decode(self, sampler: Sampler) -> Graph:
        logits, effects = self._forward(1, fill(0, DType.INT64, [1]))
        return _finished(
            [*self._choose(sampler, build.reshape(logits, self._logits.shape), self.length + 1), *effects]
        )

    def _forward(self, count: Size, wanted: Value) -> tuple[Value, list[Value]]:
        shape = (self.batch, count)
        places = build.iota(shape, 1) + self.length
        ids, positions = (
            build.gather(x, [0, places], shape).to(DType.INT64) for x in (self.tokens, self.positions)
        )
        inputs = [ids, positions, self.valid, self.length.to(DType.INT64), wanted, *self.cache]
        self._check_guards(sizes_for(self._graph, inputs))
        logits, *rest = specialize(self._graph, inputs)
        written, checks = rest[: len(self.cache)], rest[len(self.cache) :]
        return logits, [
            *checks,
            *map(_assign, self.cache, written),
            _assign(self.length, self.length + count),
        ]

    def _check_guards(self, sizes: Mapping[str, Size]) -> None:
        for guard in self._guards:
            slack = substitute(guard.slack, sizes)
            if any(evaluate(slack, {COUNT: count}) < 0 for count in range(1, self.most_at_once + 1)):
                raise UnsupportedError(
                    f"capturing the model assumed {guard.text}, which not every step meets"
                )

    def _choose(self, sampler: Sampler, logits: Value, place: Value) -> list[Value]:
        temperature, top_p, penalty = (build.narrow(self.numbers, 0, at, 1) for at in range(3))
        if sampler.penalizes:
            logits = sampling.penalized(logits, self.tokens, self.left_padding, place, penalty)
        if sampler.random:
            uniform = build.gather(self.uniforms, [0, place], (self.batch, 1))
            token = sampling.sampled(logits, temperature, self.top_k, top_p, uniform)
        else:
            token = sampling.greedy(logits)
        updates = (self.chosen, token), (self.tokens, where(token < 0, 0, token))
        return [_assign(state, build.scatter(state, [0, place], new)) for state, new in updates]


def weight_of(state: Value) -> Weight:
    assert isinstance(state.op, ops.State)
    return state.op.weight


def _state(name: str, dtype: DType, *shape: int) -> Value:
    return Value(ops.State(Weight(name, zeros(dtype.numpy, shape))), [], dtype, shape)


def _assign(state: Value, new: Value) -> Value:
    return Value(ops.Assign(weight_of(state)), [new], state.dtype, state.shape)


def _finished(outputs: list[Value]) -> Graph:
    for output in outputs:
        attribute(output, Origin("generate", "(sampling)"))
    return simplify(Graph((), tuple(outputs)))
