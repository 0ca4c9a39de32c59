"""Grows a program line by line, and keeps the lines that PyTorch runs at every size."""

import random
import re
from typing import NamedTuple

import torch

from support.fuzzing import lines, uncommon_lines
from support.fuzzing.programs import DYNAMIC, LAYOUTS, OTHERS, TYPE_NAMES, Leaf, Program, namespace

_SIZES = [1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 16, 17, 31, 32, 33, 64, 65, 130]
_MOST_ELEMENTS = 40_000
_MIXES = [(3, 3, 2, 2, 2, 2), (6, 1, 5, 1, 1, 1), (2, 2, 1, 1, 5, 1), (3, 2, 2, 1, 0, 5), (3, 3, 1, 5, 1, 1)]
"""Weights of the families. Each program takes one."""
_WRITES = lines.write, uncommon_lines.mutation


class Subject(NamedTuple):
    """The tensor that a new line works on."""

    name: str
    example: torch.Tensor
    shape: list
    """With None for a size that varies and is not the dynamic one."""
    dim: int
    """A random one of its dimensions."""
    dtype: str


def random_program(seed, route, uncommon=False):
    return Builder(seed, route, uncommon).build()


class Builder:
    def __init__(self, seed, route, uncommon):
        rng = self.rng = random.Random(seed)
        is_dynamic = route != "vk" and rng.random() < 0.35
        first = rng.choice([10, 11, 13, 14])
        small = [1, 1, 2, 5] if uncommon else [2, 3, 5, 8]
        sizes = (first, rng.choice(small), rng.choice([16, 19, 37])) if is_dynamic else (first, first)
        grad = route in ("vk", "dynamo") and rng.random() < 0.45
        self.program = Program(
            seed, sizes, grad, half=route in ("compile", "saved", "archive") and rng.random() < 0.12
        )
        self.floats = ["f32"] * 3 + rng.choice([[], [], [], [], ["f16"] * 4, ["bf16"] * 4])
        self._scopes, self._names, self._leaf_count, self._new_leaves = (
            [namespace() for _ in sizes],
            [],
            0,
            [],
        )
        self._families, self._mix = lines.FAMILIES, rng.choice(_MIXES)
        if uncommon:
            self._families, self._mix = (
                [*lines.FAMILIES, *uncommon_lines.FAMILIES],
                (3, 1, 2, 1, 1, 1, *self._mix),
            )
        shape = [self.size() for _ in range(rng.choice([1, 2, 2, 3, 3, 3, 4, 4]))]
        while torch.Size(shape).numel() > 1500:
            shape[shape.index(max(shape))] = rng.randint(1, 6)
        if is_dynamic:
            shape[rng.randrange(len(shape))] = DYNAMIC
        for at in range(rng.randint(1, 3)):
            dtype = rng.choice(self.floats if at == 0 or rng.random() < 0.5 else list(OTHERS))
            own = (
                shape if at == 0 else [1 if rng.random() < 0.2 else x for x in shape][rng.choice([0, 0, 1]) :]
            )
            kind = "buffer" if at and DYNAMIC not in own and rng.random() < 0.3 else "input"
            self._names.append(self.leaf(own, dtype, kind))
        self.program.leaves += self._new_leaves

    def build(self):
        rng, program = self.rng, self.program
        wanted = rng.randint(4, 22)
        for _ in range(wanted * 12):
            if len(program.lines) < wanted:
                self._try_line()
        read = "\n".join(line.partition(" = ")[2] for line in program.lines)
        unused = [name for name in self._names if name[0] == "v" and not re.search(rf"\b{name}\b", read)]
        program.outputs = unused[-5:] + rng.choices(self._names, k=rng.randint(1, 2))
        program.last_layout = rng.choice([None] * 8 + LAYOUTS)
        return program

    def _try_line(self):
        rng, self._new_leaves = self.rng, []
        (family,) = rng.choices(self._families, self._mix)
        source = rng.choice(self._names[-3:] if rng.random() < 0.65 else self._names)
        example, name = self._scopes[0][source], f"v{len(self.program.lines)}"
        dim = rng.randrange(max(example.dim(), 1))
        try:
            text = family(self, Subject(source, example, self.shape(source), dim, TYPE_NAMES[example.dtype]))
            line = text if family in _WRITES else f"{name} = {text}"
            for scope in self._scopes:
                exec(line, scope)
                assert family in _WRITES or self._is_tame(scope[name])
            assert family in _WRITES or len({scope[name].dim() for scope in self._scopes}) == 1
        except Exception:
            return
        self.program.leaves += self._new_leaves
        self.program.lines.append(line)
        self._names += [] if family in _WRITES else [name]

    def _is_tame(self, x):
        fits = x.numel() <= _MOST_ELEMENTS and x.dim() <= 5 and x.dtype in TYPE_NAMES
        is_wanted = fits and (x.numel() or self.rng.random() < 0.1)
        return is_wanted and (not x.is_floating_point() or bool((x.abs() < 3e3).all()))

    def choose(self, *options):
        """An option that adds leaves is a function, so that only the chosen one does."""
        option = self.rng.choice(options)
        return option() if callable(option) else option

    def size(self):
        return self.rng.choice(_SIZES)

    def shape(self, name):
        sizes = zip(*(scope[name].shape for scope in self._scopes), strict=True)
        return [x[0] if len(set(x)) == 1 else DYNAMIC if x == self.program.sizes else None for x in sizes]

    def leaf(self, shape, dtype, kind=None, span=None):
        program = self.program
        kind = "input" if DYNAMIC in shape else kind or self.rng.choice(["weight", "weight", "input"])
        layout = self.rng.choice(["dense"] * 3 + LAYOUTS)
        self._leaf_count += 1
        name = f"{'x' if kind == 'input' else kind[0]}{self._leaf_count + 100}"
        self._new_leaves.append(leaf := Leaf(name, kind, tuple(shape), dtype, layout, span))
        for call, scope in enumerate(self._scopes):
            x = leaf.make(program.seed, program.sizes[call], call)
            learns = program.grad and kind != "buffer" and x.is_floating_point()
            scope[name] = x.detach().requires_grad_() if learns else x
        return name

    def partner(self, x, same_shape=False):
        """A tensor, old or new, that broadcasts with `x`."""
        rng, shape = self.rng, x.shape

        def fits(name):
            other = self.shape(name)
            pairs = zip(shape[::-1], other[::-1], strict=False)
            return other == shape if same_shape else all(a == b or 1 in (a, b) for a, b in pairs)

        if rng.random() < 0.75:
            return rng.choice([name for name in self._names if fits(name)])
        if same_shape:
            return self.leaf(shape, x.dtype)
        own = [1 if size is None or rng.random() < 0.4 else size for size in shape]
        return self.leaf(own[rng.randint(0, len(own)) :], x.dtype)

    def indices(self, x, dim, shape, negative=False):
        size = min(scope[x.name].shape[dim] for scope in self._scopes)
        return self.leaf(shape, "i64", span=(-size * negative, size))

    def permutation(self, x):
        return f"{self.leaf([x.shape[x.dim]], 'i64')}.argsort(stable=True)"

    def subscript(self, x):
        parts = [":", ":", ":", "1:", ":-1", "::2", "1::2", "1::3", "-2:", ":3", "0", "-1", "None", "2:-1"]
        if self.rng.random() < 0.7:
            return ", ".join(self.rng.choices(parts, k=self.rng.randint(1, max(x.example.dim(), 1))))
        return f"..., {self.rng.choice(parts)}"
