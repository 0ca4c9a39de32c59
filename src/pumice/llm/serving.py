"""`pumice.openai_app`, which can be imported without the `serve` extra."""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

from pumice.errors import InputError, PumiceError
from pumice.llm.engine.engine import Engine
from pumice.llm.model import CausalLM

if TYPE_CHECKING:
    from starlette.applications import Starlette


def openai_app(
    load: Callable[[], CausalLM],
    name: str,
    *,
    tokenizer: Any = None,
    api_key: str | None = None,
    allow_origins: Collection[str] = (),
    max_sequences: int = 32,
    max_waiting: int = 256,
    cache_tokens: int | None = None,
) -> "Starlette":
    """An ASGI application with OpenAI's API for one model. It needs the `serve` extra.

    Args:
        load: Makes the model: now, and again after a lost device.
        name: The model's, for clients.
        tokenizer: By default the model's own.
        api_key: What clients must send as their bearer token.
        allow_origins: Those of the web pages that may call it.
        max_sequences: The most choices that run at once.
        max_waiting: The most that wait beside them.
        cache_tokens: The most that the KV cache holds. By default all that those choices could use.
    """
    try:
        from pumice.llm.server.app import application
        from pumice.llm.server.backend import Backend
        from pumice.llm.server.frontend import Frontend
    except ModuleNotFoundError as error:
        raise missing_extra(error) from error
    if api_key is not None and not api_key.strip():
        raise InputError("the API key is empty")
    for what, count, least in ("max_sequences", max_sequences, 1), ("max_waiting", max_waiting, 0):
        if not (isinstance(count, int) and least <= count <= 1 << 16):
            raise InputError(f"{what}: got {count!r}, expected an integer from {least} to {1 << 16}")
    origins = [allow_origins] if isinstance(allow_origins, str) else list(allow_origins)
    batch_sizes = [*(1 << x for x in range(max_sequences.bit_length())), max_sequences]

    def engine_of(lm: CausalLM) -> Engine:
        lm._drop_dense_caches()
        return lm._start_engine(batch_sizes, cache_tokens)

    frontend = Frontend(lm := load(), tokenizer)
    backend = Backend(engine_of(lm), lambda: engine_of(load()), max_waiting)
    return application(name, frontend, backend, api_key and api_key.strip(), origins)


def missing_extra(error: ModuleNotFoundError) -> PumiceError:
    return PumiceError(f'The server needs {error.name}: install Pumice with its "serve" extra')
