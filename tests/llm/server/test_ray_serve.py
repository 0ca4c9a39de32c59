import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest
import ray
from ray import serve
from support.ray_cluster import example, local_cluster
from support.serving import Client


@pytest.mark.slow
def test_replicas_answer_as_one_server_does(tmp_path, monkeypatch, lm, words, client):
    lm.save(tmp_path / "tiny.pumice", words)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setattr(program := example("serve_with_ray"), "MAX_SEQUENCES", 2)
    monkeypatch.setattr(serve, "run", partial(lambda run, app, blocking: run(app), serve.run))
    options = f"--replicas 2 --gpus-per-replica 0.5 --port {port}".split()  # there is only one device
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path / "tiny.pumice"), *options])
    monkeypatch.setenv("PUMICE_API_KEY", "sesame")
    with local_cluster(monkeypatch, gpus=1), ThreadPoolExecutor(6) as pool:
        program.main()
        replicas, prompts = Client(port, "sesame"), [f"stone {at}" for at in range(12)]
        assert ray.available_resources().get("GPU", 0) == 0
        found = pool.map(
            lambda x: "".join(y.choices[0].text for y in replicas.complete(x, stream=True)), prompts
        )
        assert list(found) == [client.complete(x).choices[0].text for x in prompts]
        with pytest.raises(openai.AuthenticationError):
            Client(port).complete("stone")
        serve.shutdown()
