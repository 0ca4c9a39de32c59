"""A random program: lines of Python, and the tensors that they start from."""

import re
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
OTHERS = {
    "i64": torch.int64,
    "i32": torch.int32,
    "i16": torch.int16,
    "i8": torch.int8,
    "u8": torch.uint8,
    "b8": torch.bool,
}
TYPES = FLOATS | OTHERS
TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}
LAYOUTS = ["dense", "transposed", "offset", "gaps"]
DYNAMIC = "N"


@dataclass(frozen=True)
class Leaf:
    name: str
    kind: str
    """An input, a weight or a buffer."""
    shape: tuple
    dtype: str
    layout: str = "dense"
    span: tuple | None = None
    """Of an integer's values."""

    def make(self, seed, size, call, float64=False, device="cpu", layout=None):
        salt = int(self.name[1:]) * 7 + (call if self.kind == "input" else 0)
        generator = torch.Generator().manual_seed(seed * 1009 + salt)
        shape, dtype = [size if x == DYNAMIC else x for x in self.shape], TYPES[self.dtype]
        if dtype.is_floating_point:
            x = torch.randn(shape, generator=generator, dtype=torch.float32).to(dtype)
            x = x.double() if float64 else x
        else:
            low, high = self.span or {"b8": (0, 2), "u8": (0, 20)}.get(self.dtype, (-9, 10))
            x = torch.randint(low, high, shape, generator=generator).to(dtype)
        match layout or self.layout:
            case "transposed" if x.dim() > 1:
                return x.transpose(0, -1).contiguous().to(device).transpose(0, -1)
            case "offset" if x.dim():
                return torch.cat([x[:1], x]).to(device)[1:]
            case "gaps" if x.dim():
                return torch.stack([x, x], -1).to(device)[..., 1]
        return x.to(device)


@dataclass
class Program:
    seed: int
    sizes: tuple
    """The dynamic size, for each call."""
    grad: bool
    half: bool = False
    """Whether it is compiled with `precision="fp16"`."""
    last_layout: str | None = None
    """Of all inputs in the last call, if not their own."""
    leaves: list = field(default_factory=list)
    lines: list = field(default_factory=list)
    outputs: list = field(default_factory=list)

    @property
    def input_leaves(self):
        return [x for x in self.leaves if x.kind == "input"]

    def source(self, watched=False):
        body = [f"{x.name} = self.{x.name}" for x in self.leaves if x.kind != "input"]
        for at, line in enumerate(self.lines):
            body += [line, f"watch({at}, {re.search(r'[a-z][0-9]+', line)[0]})"] if watched else [line]
        body.append(f"return ({', '.join(self.outputs)},)")
        head = f"def forward(self, {', '.join(x.name for x in self.input_leaves)}):\n"
        return head + "".join(f"    {line}\n" for line in body)

    def module(self, float64=False, device="cpu", watch=None):
        """`watch` is called with each line's number and the tensor that the line makes or writes."""
        scope = namespace(float64) | {"watch": watch}
        exec(self.source(watch is not None), scope)
        module = type("Model", (torch.nn.Module,), {"forward": scope["forward"]})()
        for leaf in self.leaves:
            if leaf.kind != "input":
                x = leaf.make(self.seed, 0, 0, float64, device)
                if leaf.kind == "weight" and x.is_floating_point():
                    module.register_parameter(leaf.name, torch.nn.Parameter(x, self.grad))
                else:
                    module.register_buffer(leaf.name, x)
        return module

    def inputs(self, call, float64=False, device="cpu"):
        layout = self.last_layout if call == len(self.sizes) - 1 else None
        made = [x.make(self.seed, self.sizes[call], call, float64, device, layout) for x in self.input_leaves]
        return [x.detach().requires_grad_() if self.grad and x.is_floating_point() else x for x in made]

    def __str__(self):
        settings = f"N in {self.sizes}, grad={self.grad}, fp16={self.half}, last_layout={self.last_layout}"
        leaves = [
            f"# {x.name}: {x.kind} {x.dtype}{list(x.shape)} {x.layout} {x.span or ''}" for x in self.leaves
        ]
        return "\n".join([f"# seed {self.seed}, {settings}", *leaves, self.source()])


def namespace(float64=False):
    types = {name: torch.float64 if float64 and name in FLOATS else x for name, x in TYPES.items()}
    return {
        "torch": torch,
        "F": F,
        "checkpoint": checkpoint,
        "inf": float("inf"),
        "__name__": "fuzzed",
        **types,
    }
