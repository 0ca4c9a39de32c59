"""`torch.compile(model, backend="pumice")`. PyTorch finds `backend` through the package's entry point."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

from pumice.errors import InputError
from pumice.frontend import changes, to_array
from pumice.frontend.aot import SEED, Traced, compile_graph
from pumice.ir import Value, build, ops
from pumice.ir.signature import InputLeaf
from pumice.ir.types import OPAQUE
from pumice.program import bridge
from pumice.program.arguments import Arguments, Kind
from pumice.program.compiler import build_program
from pumice.program.freeing import freeing_on_failure
from pumice.program.options import Options
from pumice.program.program import Program
from pumice.program.progress import show_progress
from pumice.program.tensor import Tensor, tensor
from pumice.vulkan import Device

_uploads: dict[Device, Any] = defaultdict(changes.table_by_tensor)


def backend(
    module: Any, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    names = [field.name for field in fields(Options)]
    if unknown := set(options or {}) - set(names):
        hint = "; torch.compile has its own dynamic=" if "dynamic_shapes" in unknown else ""
        raise InputError(
            f"options: got {', '.join(sorted(unknown))}, expected any of {', '.join(names)}{hint}"
        )
    chosen = Options(**(options or {}))
    return compile_graph(module, examples, chosen.dtypes(), partial(_Runner, chosen))


class _Runner:
    """Runs one graph, whose weights arrive as arguments.

    For inference they are compiled in as constants, so that they are folded and packed, and the graphs for
    other shapes share the results. Once they change, or another module's arrive, the graph is compiled again
    to read them from device tensors kept up to date.
    """

    def __init__(self, options: Options, traced: Traced) -> None:
        self._options, self._traced = options, traced
        self._open_devices()
        tensors = [
            at for at, tree in enumerate(traced.signature.parameters.values()) if isinstance(tree, InputLeaf)
        ]
        self._inputs = {at: x for at, x in zip(tensors, traced.graph.inputs, strict=True) if x.type != OPAQUE}
        static = {at for at, x in self._inputs.items() if all(isinstance(size, int) for size in x.shape)}
        self._lasting = [] if traced.on_vk else sorted(traced.lasting & static)  # those are there already
        self._frozen: list[tuple[weakref.ref[Any], Hashable]] | None = None
        self._program: Program | None = None
        self._lock = threading.Lock()

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        if SEED in self._traced.signature.parameters:
            args = [*args, bridge.connected().next_seed()]
        if any(device.has_failed for device in self._devices):  # the model still has its weights
            self._open_devices()
            self._program = self._frozen = None
        with self._lock:
            if self._program is None and self._should_freeze(args):
                self._program = self._compile({at: args[at] for at in self._lasting})
                self._frozen = [(weakref.ref(args[at]), changes.stamp(args[at])) for at in self._lasting]
            elif self._program is None or not self._is_current(args):
                self._program = self._frozen = None
                self._program = self._compile({})
            program, is_frozen = self._program, self._frozen is not None
        if is_frozen:
            skipped = set(self._lasting)
            given = [argument for at, argument in enumerate(args) if at not in skipped]
        else:
            given = [self._resident(x) if self._lasts(at, x) else x for at, x in enumerate(args)]
        call = Arguments(program._signature, self._device, given, {})
        results: list[Any] = program._call(call, Kind.VK if self._traced.on_vk else Kind.TORCH)
        return results

    def _open_devices(self) -> None:
        self._devices = self._options.devices()
        self._device = self._devices[0]
        for device in [device for device in _uploads if device.has_failed]:
            _uploads.pop(device, None)

    def _should_freeze(self, args: Sequence[Any]) -> bool:
        """Not weights that another graph keeps up to date on the device: those would be held twice."""
        return not self._traced.trains and not any(args[at] in _uploads[self._device] for at in self._lasting)

    def _is_current(self, args: Sequence[Any]) -> bool:
        pairs = zip(self._lasting, self._frozen or (), strict=False)
        return all(held() is args[at] and stamp == changes.stamp(args[at]) for at, (held, stamp) in pairs)

    def _lasts(self, position: int, argument: Any) -> bool:
        return (
            position in self._inputs
            and not bridge.is_vk_tensor(argument)
            and (position in self._traced.lasting or changes.is_parameter(argument))
        )

    def _resident(self, weight: Any) -> Tensor:
        uploads, stamp = _uploads[self._device], changes.stamp(weight)
        if weight not in uploads or uploads[weight][0] != stamp:
            uploads[weight] = stamp, tensor(weight, device=self._device.info)
        held: Tensor = uploads[weight][1]
        return held

    def _compile(self, weights: Mapping[int, Any]) -> Program:
        traced, names = self._traced, self._traced.signature.positional
        constants: dict[Value, Value] = {
            self._inputs[at]: build.constant(names[at], to_array(x)) for at, x in weights.items()
        }
        # Compiling moves a constant's elements to the device, and these must outlast that.
        literals = {x: x.op.weight for x in traced.graph.values if isinstance(x.op, ops.Constant)}
        constants |= {x: build.constant(weight.name, weight.array) for x, weight in literals.items()}
        kept = {name: traced.signature.parameters[name] for at, name in enumerate(names) if at not in weights}
        signature = replace(traced.signature, parameters=kept, positional=tuple(kept))
        with show_progress() as progress, freeing_on_failure():
            return build_program(
                traced.graph.bind(constants),
                signature,
                self._options,
                progress,
                shares_weights=True,
            )
