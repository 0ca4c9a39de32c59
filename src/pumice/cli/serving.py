"""`pumice serve`."""

import ipaddress
import logging
import os
import signal
import socket
import sys
from contextlib import suppress
from typing import Annotated

import typer

from pumice.cli import options
from pumice.cli.language_models import early_tokenizer, loader
from pumice.cli.terminal import printable
from pumice.errors import PumiceError


def serve(
    model: options.LanguageModel,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(help="What clients must send as their key. By default PUMICE_API_KEY.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="Let web pages of this origin call the server. Can be repeated.")
    ] = None,
    max_sequences: Annotated[int, typer.Option(min=1, help="The most replies that are made at once.")] = 32,
    max_waiting: Annotated[int, typer.Option(min=0, help="The most that wait their turn.")] = 256,
    cache_tokens: Annotated[
        int | None, typer.Option(min=1, help="The most tokens in the KV cache, of all replies together.")
    ] = None,
    tokenizer: options.Tokenizer = None,
    max_length: options.MaxLength = None,
    precision: options.LanguagePrecisionName = None,
    quantize: options.Quantize = None,
    device: options.DevicesOption = None,
    memory_limit: options.MemoryLimit = None,
    offload: options.Offload = False,
    kv_cache: options.KvCache = None,
) -> None:
    """Serve a language model through OpenAI's API. SIGTERM or Ctrl-C lets the requests in progress finish.

    \b
    Example:
      pumice serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8000
    """
    from pumice.llm.serving import missing_extra, openai_app

    try:
        import uvicorn
    except ModuleNotFoundError as error:
        raise missing_extra(error) from error
    if api_key is None:  # typer 0.26.0 passes over an option's `envvar`, which would leave the server open
        api_key = os.environ.get("PUMICE_API_KEY")
    placement = {"device": device or None, "memory_limit": memory_limit, "offload": offload}
    load = loader(model, max_length, precision, quantize, kv_cache, **placement)
    with _listening(host, port) as listener:  # first, so that a port in use shows before the wait
        address, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            _say(f"warning: whoever can reach {address} can use this server; set --api-key")
        name = model.encode(errors="replace").decode()
        app = openai_app(
            load,
            name,
            tokenizer=early_tokenizer(model, tokenizer),
            api_key=api_key,
            allow_origins=allow_origin or (),
            max_sequences=max_sequences,
            max_waiting=max_waiting,
            cache_tokens=cache_tokens,
        )
        logging.basicConfig(format="pumice: %(message)s")
        # The access log would show a query string, which may hold a prompt.
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, ws="none"))
        # uvicorn handles the signal while it runs, and raises it again when it has finished.
        signal.signal(signal.SIGTERM, server.handle_exit)
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        _say(f"serving {name} at {url}, {app.state.service.backend.engine}")
        with suppress(KeyboardInterrupt):
            server.run([listener])


def _listening(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        raise PumiceError(f"Cannot listen on {host}, port {port}: {error.strerror or error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # or tokens would wait for each other
    return listener


def _say(message: str) -> None:
    print(f"pumice: {printable(message)}", file=sys.stderr, flush=True)
