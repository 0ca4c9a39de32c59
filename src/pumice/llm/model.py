"""`pumice.CausalLM`."""

import io
import os
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

from pumice import archive
from pumice.execution.budget import DeviceBudget, DeviceChoice
from pumice.execution.executable import Executable
from pumice.execution.freeing import freeing_on_failure
from pumice.ir import DType, Graph
from pumice.llm import tokenizing
from pumice.llm.cache import Shapes
from pumice.llm.capturing import Captured, CaptureOptions, capture_model
from pumice.llm.checkpoint.opening import open_source
from pumice.llm.generating import Generating
from pumice.llm.overlapping import Calls
from pumice.passes import optimize
from pumice.passes.quantize import Scheme
from pumice.program import files
from pumice.program.fallback import announce_host_calls
from pumice.program.options import Options
from pumice.program.progress import show_progress


class CausalLM(Generating):
    """A causal language model of transformers, compiled to generate on a Vulkan device.

    The model is left as it was. Token ids are `[batch, tokens]`, as a PyTorch tensor, a NumPy array or lists.
    Results are PyTorch tensors if the ids are, and else NumPy arrays.

    Args:
        model: Or a hub name, a folder or a GGUF file, whose weights then go straight to the device.
        max_length: The most tokens, prompt included, that the cache holds. By default 2048, or the model's
            own limit if that is less.
        kv_cache: "int8" keeps keys and values in eight bits.
        precision, quantize, fallback, tune, device, memory_limit, offload: As in `pumice.compile`.
    """

    def __init__(
        self,
        model: Any,
        max_length: int | None = None,
        *,
        precision: Literal["fp16"] | None = None,
        quantize: Scheme | None = None,
        fallback: bool = True,
        tune: bool = False,
        device: DeviceChoice = None,
        memory_limit: int | None = None,
        offload: bool = False,
        kv_cache: Literal["int8"] | None = None,
    ) -> None:
        options = Options(precision, fallback, tune, device, quantize, memory_limit, offload)
        captured = prepare(model, max_length, options, options.dtypes(), kv_cache)
        self._context = captured.context
        self._start(captured.entry, captured.about, options.open_budgets(), tune, trusted=True)

    @classmethod
    def _from_file(cls, contents: archive.Contents, budgets: list[DeviceBudget], tune: bool) -> Self:
        assert contents.language_model is not None
        loaded = cls.__new__(cls)
        loaded._start(files.main_entry(contents), contents.language_model, budgets, tune, trusted=False)
        return loaded

    def _start(
        self,
        entry: archive.Entry,
        about: archive.LanguageModel,
        budgets: list[DeviceBudget],
        tune: bool,
        trusted: bool,
    ) -> None:
        self._entry, self._about, self._shapes, self._trusted = entry, about, Shapes.of(entry), trusted
        self._executable = Executable(budgets, tune, "model")
        self._sessions, self._calls = {}, Calls()
        try:
            with freeing_on_failure():
                self._compile_usual_steps()
        except BaseException:
            self._let_go()
            del self._executable  # the error's traceback may keep `self`
            raise

    def save(self, path: files.FilePath, tokenizer: Any = None) -> None:
        """Write one file that `pumice.load` runs without PyTorch.

        It also holds `tokenizer`, for `pumice chat`: by default the model's own, if that is on this machine.
        """
        with self._in_use():
            files.save(path, self._contents(tokenizing.with_tokenizer(self._about, tokenizer)))

    def __reduce__(self) -> tuple[Any, ...]:
        with self._in_use():
            return from_bytes, (files.to_bytes(self._contents(self._about)), *self._pickled_options())

    def __repr__(self) -> str:
        return f"<pumice.CausalLM for {self.max_length} tokens on {self._executable.device.info}>"

    def _let_go(self) -> None:
        self._entry = archive.Entry(Graph((), ()), self._entry.signature)
        self._sessions, self._engine = {}, None

    def _contents(self, about: archive.LanguageModel) -> archive.Contents:
        return archive.Contents({archive.MAIN: self._entry}, language_model=about)


def prepare(
    model: Any,
    max_length: int | None,
    options: Options,
    dtypes: Collection[DType],
    kv_cache: Literal["int8"] | None = None,
) -> Captured:
    """Captures and optimises a model, or what a name stands for."""
    wanted = CaptureOptions(max_length, options.half, frozenset(dtypes), kv_cache)
    with show_progress() as progress:
        progress("Capturing the model", 0, 0)
        if isinstance(model, str | os.PathLike):
            captured = open_source(os.fspath(model), wanted, not (options.half or options.quantize))
        else:
            captured = capture_model(model, wanted)
        announce_host_calls(captured.entry.graph, options.fallback, stacklevel=4)
        progress("Optimizing the graph", 0, 0)
        if options.quantize == "q4":
            from pumice.llm.importance import quantize_by_importance

            quantizer = partial(quantize_by_importance, captured=captured, options=options, progress=progress)
            graph = optimize(captured.entry.graph, options.half, quantizer)
        else:
            graph = options.optimized(captured.entry.graph)
    return replace(captured, entry=replace(captured.entry, graph=graph))


def export_language_model(
    source: str, path: files.FilePath, max_length: int | None, kv_cache: Any, **options: Any
) -> None:
    """Writes the file that `CausalLM(source, ...).save(path)` would."""
    captured = prepare(source, max_length, Options(**options), set(DType), kv_cache)
    about = tokenizing.with_tokenizer(captured.about, None, downloads=True)
    files.save(path, archive.Contents({archive.MAIN: captured.entry}, language_model=about))


def from_bytes(
    saved: bytes, device: DeviceChoice = None, memory_limit: int | None = None, offload: bool = False
) -> CausalLM:
    """Pickles name this function, so it must stay where it is."""
    with files.opened(io.BytesIO(saved), "the pickled model", device, memory_limit, offload) as (
        contents,
        budgets,
    ):
        return CausalLM._from_file(contents, budgets, tune=False)
