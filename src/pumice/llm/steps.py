"""The graphs that a language model replays. Most take no arguments: all they need is state on the GPU."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from pumice.archive import Entry
from pumice.errors import UnsupportedError
from pumice.execution.entry_point import EntryPoint
from pumice.execution.executable import Executable
from pumice.ir import DType, Graph, Origin, Scalar, Size, Value, as_value, build, fill, ops, where
from pumice.ir.graph import attribute
from pumice.ir.symbolic import Sizes, evaluate, substitute, symbol
from pumice.ir.verify import ShapeConstraints
from pumice.llm import sampling
from pumice.llm.cache import Shapes
from pumice.llm.state import assign, new_state
from pumice.passes.simplify import simplify
from pumice.passes.specialize import sizes_for, specialize
from pumice.program.progress import show_progress

COUNT = "s0"
"""The symbol for how many tokens a step takes."""
MOST_VERIFIED = 8
"""The tokens of a step that verifies a draft, which are few enough rows for the matmul to be a GEMV."""


class Sampler(NamedTuple):
    """What shapes the graph. The other settings are state."""

    random: bool
    penalizes: bool
    bans: bool = False
    no_repeat_ngram_size: int = 0


class Steps:
    """For one batch size. A step reads its tokens from `tokens` at `length`, which it then advances."""

    def __init__(self, entry: Entry, batch: int, cache: list[Value]) -> None:
        self._entry, self._shapes, self.batch = entry, Shapes.of(entry), batch
        capacity = self._shapes.capacity
        self.most_at_once = self._shapes.most_at_once
        self.most_verified = min(MOST_VERIFIED, self.most_at_once)
        self.length, self.top_k = new_state("length", DType.INT32), new_state("top_k", DType.INT32)
        self.tokens, self.positions, self.chosen = (
            new_state(name, DType.INT32, batch, capacity) for name in ("tokens", "positions", "chosen")
        )
        self.valid = new_state("valid", DType.BOOL, batch, capacity)
        self.left_padding = new_state("left padding", DType.INT32, batch, 1)
        self.uniforms = new_state("uniforms", DType.FLOAT32, batch, capacity)
        self.numbers = new_state("temperature, top_p, min_p and penalty", DType.FLOAT32, 4)
        self.banned_until = new_state("banned until", DType.INT32, 1, self._shapes.vocabulary)
        """For each token, the first place at which it may be chosen."""
        self._logits = new_state("logits", DType.FLOAT32, batch, self._shapes.vocabulary)
        self.cache = cache

    def prefill(self) -> Graph:
        count = symbol(COUNT, 1, self.most_at_once, self.most_at_once)
        logits, effects = self._forward(count, build.reshape(as_value(count - 1, DType.INT64), [1]))
        return finished([assign(self._logits, build.reshape(logits, self._logits.shape)), *effects])

    def score(self) -> Graph:
        count = symbol(COUNT, 1, self.most_at_once, self.most_at_once)
        logits, effects = self._forward(count, build.iota([count], 0, DType.INT64))
        return finished([logits, *effects])

    def first_choice(self, sampler: Sampler) -> Graph:
        return finished(self._append(sampler, self._logits, self.length))

    def decode(self, sampler: Sampler, is_long: bool = False) -> Graph:
        logits, effects = self._forward_one()
        graph = finished([*self._append(sampler, logits, self.length + 1), *effects])
        return graph.rewrite(_with_many_keys) if is_long else graph

    def first_logits(self) -> Graph:
        """This and `next_logits` leave the choice to the host."""
        return finished([build.copy(self._logits)])

    def next_logits(self) -> Graph:
        logits, effects = self._forward_one()
        return finished([logits, *effects])

    def verify(self, sampler: Sampler) -> Graph:
        """For one sequence. It takes the last token and a draft, and gives the token to follow each of those.

        It also gives how many of them count: up to the first that differs from the draft. The length advances
        by so many, which takes the rest back.
        """
        count = symbol(COUNT, 1, self.most_verified, self.most_verified)
        given = Value(ops.Input("draft"), [], DType.INT32, (1, count))
        offsets = build.iota(given.shape, 1)
        text = build.scatter(self.tokens, [0, offsets + self.length], given, distinct=True)
        logits, effects = self._apply(given, build.iota([count], 0, DType.INT64))
        # Each position is a row of its own, and is chosen just as `decode` would choose it.
        places = build.transpose(offsets) + self.length + 1
        rows = build.squeeze(logits, [0])
        chosen = build.transpose(self._choose(sampler, rows, text, places))
        drafted = build.gather(text, [0, build.transpose(places)], given.shape)
        agreed = build.reduce(Scalar.MIN, where(chosen.eq(drafted), count - 1, offsets), [1])
        kept = build.reshape(agreed + 1, ())
        text = build.scatter(text, [0, build.transpose(places)], _readable(chosen), distinct=True)
        effects += [assign(self.tokens, text), assign(self.length, self.length + kept)]
        return finished([chosen, kept, *effects], given)

    def _forward_one(self) -> tuple[Value, list[Value]]:
        logits, effects = self._forward(1, fill(0, DType.INT64, [1]))
        return build.reshape(logits, self._logits.shape), effects

    def _forward(self, count: Size, wanted: Value) -> tuple[Value, list[Value]]:
        logits, effects = self._apply(self._next(self.tokens, count), wanted)
        return logits, [*effects, assign(self.length, self.length + count)]

    def _next(self, state: Value, count: Size) -> Value:
        shape = (self.batch, count)
        return build.gather(state, [0, build.iota(shape, 1) + self.length], shape)

    def _apply(self, tokens: Value, wanted: Value) -> tuple[Value, list[Value]]:
        """The model, on `tokens` that come at `length`."""
        ids, positions = (x.to(DType.INT64) for x in (tokens, self._next(self.positions, tokens.shape[1])))
        inputs = [ids, positions, self.valid, self.length.to(DType.INT64), wanted, *self.cache]
        logits, *rest = apply_model(self._entry, inputs)
        written, checks = rest[: len(self.cache)], rest[len(self.cache) :]
        return logits, [*checks, *map(assign, self.cache, written)]

    def _append(self, sampler: Sampler, logits: Value, place: Value) -> list[Value]:
        token = self._choose(sampler, logits, self.tokens, place)
        updates = (self.chosen, token), (self.tokens, _readable(token))
        return [assign(state, build.scatter(state, [0, place], new)) for state, new in updates]

    def _choose(self, sampler: Sampler, logits: Value, text: Value, place: Value) -> Value:
        """The token for `place` in each row. The rows are sequences, or else places in one sequence."""
        temperature, top_p, min_p, penalty = (build.narrow(self.numbers, 0, at, 1) for at in range(4))
        rows = logits.shape[0]
        text, uniforms = (build.broadcast(x, (rows, x.shape[1])) for x in (text, self.uniforms))
        if sampler.penalizes:
            logits = sampling.penalized(logits, text, self.left_padding, place, penalty)
        if size := sampler.no_repeat_ngram_size:
            repeats = sampling.repeating(text, place, size, logits.shape)
            logits = sampling.without(logits, repeats, sampler.random)
        if sampler.bans:
            logits = sampling.without(logits, place < self.banned_until, sampler.random)
        if not sampler.random:
            return sampling.greedy(logits)
        uniform = build.gather(uniforms, [0, place], (rows, 1))
        return sampling.sampled(logits, temperature, self.top_k, top_p, min_p, uniform)


def apply_model(entry: Entry, inputs: Sequence[Value]) -> list[Value]:
    """The outputs of the captured step. What capturing assumed must hold for any `COUNT`."""
    sizes, most = sizes_for(entry.graph, inputs), Shapes.of(entry).most_at_once
    for guard in entry.signature.guards:
        slack = substitute(guard.slack, sizes)
        if any(evaluate(slack, {COUNT: count}) < 0 for count in range(1, most + 1)):
            raise UnsupportedError(f"capturing the model assumed {guard.text}, which not every step meets")
    return specialize(entry.graph, inputs, sizes)


def compile_step(
    executable: Executable, name: Hashable, graph: Graph, sizes: Sizes, trusted: bool
) -> EntryPoint:
    """A graph from a file is not `trusted`."""
    constraints = None if trusted else ShapeConstraints(graph)
    with show_progress() as progress:
        progress("Optimizing the graph", 0, 0)
        return executable.add(name, graph, sizes, progress, constraints)


def _with_many_keys(_: Value, value: Value) -> Value:
    if not isinstance(value.op, ops.Attention):
        return value
    return Value(replace(value.op, has_many_keys=True), value.operands, value.dtype, value.shape)


def _readable(token: Value) -> Value:
    """A step that is queued already must not look up `NO_TOKEN`."""
    return where(token < 0, 0, token)


def finished(outputs: list[Value], *inputs: Value) -> Graph:
    for output in outputs:
        attribute(output, Origin("generate", "(sampling)"))
    return simplify(Graph(inputs, tuple(outputs)))
