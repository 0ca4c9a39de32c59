"""`torch.compile(model, backend="pumice")`. PyTorch finds `backend` through the package's entry point."""

import threading
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import fields, replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from pumice.errors import InputError, OutOfMemoryError
from pumice.execution.freeing import freeing_on_failure
from pumice.execution.host import is_vk_tensor
from pumice.execution.variant import OnDevice
from pumice.ir import Value, build, ops
from pumice.program.arguments import Arguments, Kind
from pumice.program.compiler import build_program
from pumice.program.options import Options
from pumice.program.program import Program
from pumice.program.progress import show_progress
from pumice.program.tensor import Tensor, tensor
from pumice.pytorch.compat.workarounds import follow_in_place_views
from pumice.pytorch.device import interop, memory, seeds
from pumice.pytorch.dynamo.aot import SEED, Traced, compile_graph
from pumice.pytorch.dynamo.direct_call import DirectCall
from pumice.pytorch.dynamo.strides import Permuted, tensor_inputs
from pumice.pytorch.fallback.host_calls import function_named
from pumice.pytorch.tensors import to_array
from pumice.pytorch.translate.registry import is_random
from pumice.pytorch.weights import changes
from pumice.pytorch.weights.changes import Stamp
from pumice.pytorch.weights.storages import Watched
from pumice.vulkan import Device

follow_in_place_views()  # `torch.compile` imports this module before it traces anything
_on_vk: "WeakSet[_Runner]" = WeakSet()


class _Copies(NamedTuple):
    """Views of one storage on a device, as they were after so many `writes`."""

    writes: int
    views: dict[Hashable, Tensor]


_TUNES: dict[str | None, Any] = {
    **dict.fromkeys((None, "default", "lite", "reduce-overhead"), False),  # commands are always recorded
    **dict.fromkeys(("max-autotune", "max-autotune-no-cudagraphs"), True),
}
"""For each of Inductor's modes."""
_uploads: dict[Device, WeakKeyDictionary[Watched, _Copies]] = defaultdict(WeakKeyDictionary)


def backend(
    module: Any, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    if mode not in _TUNES:
        raise InputError(f"mode: got {mode!r}, expected any of {', '.join(filter(None, _TUNES))}")
    names = [field.name for field in fields(Options)]
    if unknown := set(options or {}) - set(names):
        hint = "; torch.compile has its own dynamic=" if "dynamic_shapes" in unknown else ""
        raise InputError(
            f"options: got {', '.join(sorted(unknown))}, expected any of {', '.join(names)}{hint}"
        )
    chosen = Options(**{"tune": _TUNES[mode], **(options or {})})
    make_runner = partial(_Runner, chosen, changes.normalizes(module))
    with show_progress() as progress:
        progress("Capturing the model", 0, 0)
        return compile_graph(module, examples, chosen.dtypes(), make_runner)


class _Runner:
    """Runs one graph, whose weights arrive as arguments.

    For inference they are compiled in as constants, so that they are folded and packed, and the graphs for
    other shapes share the results. Once they change, or another module's arrive, the graph is compiled again
    to read them from device tensors kept up to date.
    """

    def __init__(self, options: Options, normalizes: bool, traced: Traced) -> None:
        if traced.stage == "backward":  # unscaled gradients underflow in half
            options = replace(options, precision=None)
        self._options, self._normalizes = options, normalizes
        self._open_devices()
        self._take(traced)
        static = {at for at, x in self._inputs.items() if all(isinstance(size, int) for size in x.shape)}
        self._foldable = [] if traced.on_vk else sorted(traced.persistent & static)  # those are there already
        calls = {x.op.operator for x in traced.graph.values if isinstance(x.op, ops.HostCall)}
        draws_on_host = any(is_random(function_named(name)) for name in calls)
        self._seeds_cpu = traced.on_vk and draws_on_host and not traced.draws_for_cpu
        self._weights: list[int] | None = None
        """The positions of the arguments that stay on the device between calls."""
        self._frozen: dict[int, Stamp] | None = None
        self._program: Program | None = None
        self._permuted: Permuted | None = None
        self._direct: DirectCall | None = None
        self._lock = threading.Lock()

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        if SEED in self._traced.signature.parameters:
            args = [*args, interop.next_seed()]
        return memory.making_room(partial(self._run, args)) if self._traced.on_vk else self._run(args)

    def _run(self, args: Sequence[Any]) -> list[Any]:
        if any(device.has_failed for device in self._devices):  # the model still has its weights
            self._open_devices()
            self._program = self._frozen = self._direct = None
        if self._direct is not None and (repeated := self._direct(args)) is not None:
            return repeated
        with self._lock:
            is_first = self._program is None
            if self._traced.on_vk and self._permuted is None:
                self._permute(args)
            if self._weights is None:
                self._weights = [at for at in self._inputs if self._lasts(at, args[at])]
            weights = [args[at] for at in self._weights]
            stamps = dict(zip(self._weights, changes.stamps(weights, self._normalizes), strict=True))
            if self._program is None or not (self._frozen or {}).items() <= stamps.items():
                with freeing_on_failure():
                    self._program = self._build(args, stamps)
            program, frozen = self._program, self._frozen
        unpermuted, args = args, args if self._permuted is None else self._permuted.arguments(args)
        if frozen is not None:
            given = [_for_host(x) for at, x in enumerate(args) if at not in frozen]
        else:
            self._admit(program, args, stamps)
            given = [
                self._resident(x, stamps[at]) if at in stamps else _for_host(x) for at, x in enumerate(args)
            ]
        call = Arguments(program._signature, self._device, given, {})
        with seeds.on_cpu() if self._seeds_cpu else nullcontext():
            results: list[Any] = program._call(call, Kind.VK if self._traced.on_vk else Kind.TORCH)
        if self._permuted is not None:
            results = self._permuted.results(results)
            if is_first:
                self._direct = DirectCall.like(program, unpermuted, given, results)
        return results

    def _permute(self, args: Sequence[Any]) -> None:
        """Fits the graph to the strides of its first call."""
        traced = self._traced
        permuted = Permuted(traced.graph, traced.signature, args, traced.orders, self._device.capabilities)
        self._take(replace(traced, graph=permuted.graph, signature=permuted.signature))
        self._permuted = permuted

    def _take(self, traced: Traced) -> None:
        self._traced, self._inputs = traced, tensor_inputs(traced.graph, traced.signature)

    def _open_devices(self) -> None:
        self._devices = self._options.devices()
        self._device = self._devices[0]
        for device in [device for device in _uploads if device.has_failed]:
            _uploads.pop(device, None)

    def _lasts(self, position: int, argument: Any) -> bool:
        is_weight = position in self._traced.persistent or changes.is_parameter(argument)
        return is_weight and not is_vk_tensor(argument)

    def _build(self, args: Sequence[Any], stamps: Mapping[int, Stamp]) -> Program:
        if self._traced.on_vk:
            self._release_the_others()
        did_fit = self._program is None or not self._program.report.offloaded_bytes
        has_changed, self._program, self._frozen = self._frozen is not None, None, None
        if self._traced.stage != "inference":
            return self._compile_resident(args, stamps)
        # Weights that another graph keeps up to date on the device would be held twice.
        if did_fit and (has_changed or any(stamps[at][0] in _uploads[self._device] for at in self._foldable)):
            # As constants they may still fit: narrowed, quantised, or spread over several devices.
            with suppress(OutOfMemoryError), freeing_on_failure():
                return self._compile_resident(args, stamps)
        program = self._compile({at: changes.unexposed(args[at]) for at in self._foldable}, args)
        self._frozen = {at: stamps[at] for at in self._foldable}
        return program

    def _release_the_others(self) -> None:
        """A graph that this one replaces would keep its activations. The rest reserve theirs again."""
        for other in [x._program for x in list(_on_vk)]:
            for compute in other._main.computes if other is not None else ():
                compute.release()
        _on_vk.add(self)

    def _compile_resident(self, args: Sequence[Any], stamps: Mapping[int, Stamp]) -> Program:
        program = self._compile({}, args, stamps)
        self._admit(program, args, stamps)
        return program

    def _admit(self, program: Program, args: Sequence[Any], stamps: Mapping[int, Stamp]) -> None:
        if self._options.memory_limit is not None:
            sizes = {stamp: args[at].nbytes for at, stamp in stamps.items()}
            program._executable.budgets[0].admit_weights(sum(sizes.values()))

    def _resident(self, weight: Any, stamp: Stamp) -> Tensor:
        storage, view, writes = stamp
        copies = _uploads[self._device].get(storage)
        if copies is None or copies.writes != writes:
            copies = _uploads[self._device][storage] = _Copies(writes, {})
        if (held := copies.views.get(view)) is None:
            if sum(x._memory.size for x in copies.views.values()) > storage.nbytes:
                copies.views.clear()  # views that overlap, such as a sliding window, could be any number
            held = copies.views[view] = tensor(changes.unexposed(weight), device=self._device.info)
        return held

    def _compile(
        self, weights: Mapping[int, Any], args: Sequence[Any], resident: Container[int] = ()
    ) -> Program:
        """`weights` become constants. The arguments at the `resident` positions come as device tensors."""
        traced, names = self._traced, self._traced.signature.positional
        constants: dict[Value, Value] = {
            self._inputs[at]: build.constant(names[at], to_array(x)) for at, x in weights.items()
        }
        # Compiling moves a constant's elements to the device, and these must outlast that.
        literals = {x: x.op.weight for x in traced.graph.values if isinstance(x.op, ops.Constant)}
        constants |= {x: build.constant(weight.name, weight.array) for x, weight in literals.items()}
        kept = {name: traced.signature.parameters[name] for at, name in enumerate(names) if at not in weights}
        signature = replace(traced.signature, parameters=kept, positional=tuple(kept))
        graph = traced.graph.bind(constants)
        brought = {x for at, x in self._inputs.items() if at in resident or is_vk_tensor(args[at])}
        inputs = [x for x in traced.graph.inputs if x not in constants]
        on_device = OnDevice([at for at, x in enumerate(inputs) if x in brought], outputs=traced.on_vk)
        with show_progress() as progress:
            return build_program(
                graph, signature, self._options, progress, shares_weights=True, on_device=on_device
            )


def _for_host(argument: Any) -> Any:
    """An argument for the host, not marked as shared with NumPy: it may be a weight of another graph."""
    is_shared = getattr(argument, "is_cpu", False) and changes.is_watched(argument)
    return changes.unexposed(argument) if is_shared else argument
