"""What makes the server safe to leave running."""

import gc
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from support.commands import fails
from support.files import python_without
from support.serving import SECONDS, Client, paused, until

LONG = {"prompt": "stone", "max_tokens": 400, "ignore_eos": True, "temperature": 0}


def test_an_oversized_body_is_refused_before_it_is_read(client):
    with socket.create_connection(("127.0.0.1", client.port), SECONDS) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 99999999999\r\n\r\n")
        assert connection.recv(99).startswith(b"HTTP/1.1 413")
    status, body = client.raw("/v1/completions", iter([b" " * (1 << 20)] * 3))  # chunked
    assert (status, body["error"]["code"]) == (413, "request_too_large")


@pytest.mark.parametrize(
    "fields", [{"prompt": [5] * 512}, {"prompt": "x" * 600}, {"prompt": "x" * 2_000_000}, {"max_tokens": 512}]
)
def test_what_is_beyond_the_context_is_refused_while_the_engine_is_busy(client, fields):
    with paused(client), pytest.raises(openai.BadRequestError, match="context length is 512") as caught:
        client.complete(**{"prompt": "x"} | fields)
    assert caught.value.code == "context_length_exceeded"


def test_a_full_queue_and_clients_that_go_away(client):
    before = client.metrics()["generated_tokens_total"]
    with paused(client):
        waiting = [client.send("/v1/completions", LONG | {"n": 32, "stream": x}) for x in (False, True)]
        until(lambda: sum(x for name, x in client.metrics().items() if name.startswith("sequences")) == 64)
        with pytest.raises(openai.RateLimitError) as caught:
            client.complete("stone")
        assert caught.value.response.headers["retry-after"] and client.raw("/health")[0] == 200
        for connection in waiting:
            connection.close()
        until(lambda: client.metrics()["sequences_waiting"] == 0)
    until(client.is_idle)
    assert client.metrics()["generated_tokens_total"] == before


def test_leaving_in_the_middle_of_a_stream_ends_it(client):
    before = client.metrics()["generated_tokens_total"]
    with client.complete(
        "stone", max_tokens=500, n=20, stream=True, extra_body={"ignore_eos": True}
    ) as stream:
        next(stream)
    until(client.is_idle)
    assert client.metrics()["generated_tokens_total"] - before < 20 * 500


def test_a_client_that_does_not_read_holds_up_nobody(client):
    fields = {
        "messages": [{"role": "user", "content": ""}],
        "logprobs": True,
        "top_logprobs": 20,
        "stream": True,
    }
    stalled = client.send("/v1/chat/completions", fields | {"max_tokens": 300, "n": 2, "ignore_eos": True})
    stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    until(lambda: not client.is_idle())
    until(client.is_idle)
    done = client.metrics().get("requests_total200", 0)
    assert client.complete("stone").choices and client.metrics()["requests_total200"] == done + 1
    stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
    assert stalled.getresponse().read().count(b'"top_logprobs"') == 600


def test_no_web_page_may_call(client):
    for origin in "https://example.com", "null", f"http://127.0.0.1:{client.port}":
        headers = {"Origin": origin, "Content-Type": "text/plain"}
        response = client.send("/v1/completions", {"prompt": "x"}, headers).getresponse()
        assert response.status == 403 and response.getheader("access-control-allow-origin") is None


@pytest.mark.slow
def test_a_soak_ends_with_every_page_free_and_memory_level(client, device):
    def one(seed):
        draw = random.Random(seed)
        fields = {
            "prompt": [draw.choice([7, 8])] * draw.randint(1, 200),
            "max_tokens": draw.randint(1, 40),
            "n": 2,
        }
        match draw.randrange(6):
            case 0:
                connection = client.send(
                    "/v1/completions", fields | {"max_tokens": 300, "stream": seed % 2 == 0}
                )
                time.sleep(draw.random() / 20)
                connection.close()
            case 1:
                assert client.raw("/v1/completions", fields | {"prompt": [999]})[0] == 400
            case 2:
                assert client.raw("/v1/completions", json.dumps(fields).encode()[:-3])[0] == 400
            case 3:
                fields = {
                    "messages": [{"role": "user", "content": str(seed)}],
                    "max_tokens": 9,
                    "logprobs": True,
                }
                assert (
                    client.raw("/v1/chat/completions", fields | {"response_format": {"type": "json_object"}})[
                        0
                    ]
                    == 200
                )
            case _:
                assert client.raw("/v1/completions", fields | {"stop": "e", "presence_penalty": 1})[0] == 200

    def memory_after(seeds):
        with ThreadPoolExecutor(12) as pool:
            list(pool.map(one, seeds))
        until(client.is_idle)
        gc.collect()
        budget = client.app.state.service.backend.engine._runner.executable.budgets[0]
        kept = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/pumice/llm/*")])
        return sum(x.size for x in kept.traces), budget._weight_bytes() + budget._activation_bytes()

    tracemalloc.start()
    try:
        (host, on_device), (later_host, later_on_device) = (
            memory_after(range(60)),
            memory_after(range(60, 240)),
        )
    finally:
        tracemalloc.stop()
    assert later_on_device == on_device and later_host - host < 50_000


@pytest.mark.slow
def test_the_command(tmp_path, lm, words):
    """From a saved file, with a key, one origin allowed, and SIGTERM in the middle of a reply."""
    lm.save(tmp_path / "tiny.pumice", words)
    command = [sys.executable, "-m", "pumice", "serve", "tiny.pumice", "--port", "0", "--max-sequences", "2"]
    command += ["--allow-origin", "https://example.com"]
    environment = os.environ | {"PUMICE_API_KEY": "sesame"}
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            said = next(line for line in server.stderr if "serving" in line)
            port = int(re.search(r"http://127\.0\.0\.1:(\d+)/v1, 2 at once", said)[1])
            client, stranger = Client(port, "sesame"), Client(port, "sesam")
            with pytest.raises(openai.AuthenticationError):
                stranger.complete("secret")
            assert [stranger.raw(x)[0] for x in ("/health", "/metrics", "/v1/models?secret")] == [
                200,
                401,
                401,
            ]
            for origin, status in ("https://example.com", 200), ("https://example.org", 403):
                response = client.send("/v1/models", None, {"Origin": origin}).getresponse()
                assert response.status == status
                assert (response.getheader("access-control-allow-origin") == origin) == (status == 200)
            assert client.raw("/v1/completions", {"prompt": "secret", "n": "secret"})[0] == 400
            stream = client.complete(
                "secret", max_tokens=500, n=3, stream=True, extra_body={"ignore_eos": True}
            )
            next(stream)
            server.send_signal(signal.SIGTERM)
            assert [x.choices[0].finish_reason for x in stream].count("length") == 3
            assert server.wait(SECONDS) == 0 and server.stderr.read() == ""
        finally:
            server.kill()


def test_what_is_wrong_shows_before_the_model_loads(capsys, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        fails("Cannot listen on 127.0.0.1", "serve", "none.pumice", "--port", taken.getsockname()[1])
    fails("the API key is empty", "serve", "none.pumice", "--port", 0, "--api-key", "")
    fails("none.pumice", "serve", "none.pumice", "--port", 0)
    assert "warning" not in capsys.readouterr().err
    # It stays on the loopback address, and only seems to be open wider.
    monkeypatch.setattr(socket.socket, "getsockname", lambda _: ("0.0.0.0", 1))
    fails("none.pumice", "serve", "none.pumice", "--port", 0, "--api-key", "k")
    assert "warning" not in capsys.readouterr().err
    fails("none.pumice", "serve", "none.pumice", "--port", 0)
    assert "warning: whoever can reach 0.0.0.0" in capsys.readouterr().err


def test_without_the_extra_the_package_imports_and_says_what_is_missing():
    code = "from pumice import *\ntry: openai_app(None, '')\nexcept PumiceError as error: print(error)"
    assert 'with its "serve" extra' in python_without(["starlette", "torch"], code).stdout
