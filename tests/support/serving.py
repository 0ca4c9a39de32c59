"""A small chat model, and a server for it on the loopback address."""

import http.client
import json
import socket
import threading
import time
from contextlib import contextmanager
from functools import cache

import openai
import tokenizers
import torch
import transformers as hf
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from support.language import COMMON

TEMPLATE = """
{%- if tools %}<|start|>system
{% for x in tools %}{{ x.function | tojson }}{% endfor %}<|end|>{% endif %}
{%- for m in messages %}<|start|>{{ m.role }}
{{ m.content }}
{%- for x in m.tool_calls or [] -%}
<call>{{ x.function.name }}:{{ x.function.arguments | tojson }}</call>
{%- endfor %}<|end|>{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant
{% endif %}"""
SECONDS = 120


def tokenizer(template=TEMPLATE):
    """Byte-level, so that a random model writes parts of characters."""
    split = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer, backend.decoder = split, tokenizers.decoders.ByteLevel()
    special = ["<pad>", "<|start|>", "<|end|>", "<call>", "</call>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300, initial_alphabet=split.alphabet(), special_tokens=special, show_progress=False
    )
    backend.train_from_iterator(
        ['the light stone floats on the water, "name": "pumice"} user assistant 軽石'], trainer
    )
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>", chat_template=template)


@cache
def model():
    """Its vocabulary is padded beyond the tokenizer's, as real ones are."""
    torch.manual_seed(0)
    config = hf.LlamaConfig(**COMMON | {"vocab_size": 310, "num_hidden_layers": 1}, eos_token_id=2)
    return hf.LlamaForCausalLM(config).eval()


def until(condition):
    deadline = time.monotonic() + SECONDS
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.01)
    return found


class Client:
    def __init__(self, port, key="none"):
        self.port, self.key = port, key
        self.openai = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0, timeout=SECONDS
        )

    def complete(self, prompt, **fields):
        return self.openai.completions.create(
            **{"model": "tiny", "prompt": prompt, "temperature": 0} | fields
        )

    def chat(self, messages, **fields):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.openai.chat.completions.create(
            **{"model": "tiny", "messages": messages, "temperature": 0} | fields
        )

    def send(self, path, body=None, headers=()):
        """The connection, on which a request has been sent."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=SECONDS)
        body = json.dumps({"model": "tiny"} | body) if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {self.key}"} | dict(headers)
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection

    def raw(self, *request):
        """The status, and the body as JSON."""
        response = (connection := self.send(*request)).getresponse()
        found = response.status, json.loads(response.read())
        connection.close()
        return found

    def metrics(self):
        text = self.send("/metrics").getresponse().read().decode()
        samples = (x for family in text_string_to_metric_families(text) for x in family.samples)
        return {"".join([x.name.removeprefix("pumice_"), *x.labels.values()]): x.value for x in samples}

    def is_idle(self):
        now = self.metrics()
        return (
            now["kv_pages_free"] == now["kv_pages"]
            and not now["sequences_running"] + now["sequences_waiting"]
        )


@contextmanager
def serving(app, key="none"):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=5))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # so that a slow reader soon fills it
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        client = Client(listener.getsockname()[1], key)
        client.app = app
        try:
            yield client
        finally:
            client.openai.close()
            server.should_exit = True
            thread.join(SECONDS)


@contextmanager
def paused(client):
    """The engine takes no step meanwhile."""
    with client.app.state.service.backend.engine._runner.executable.lifetime.lock:
        yield
