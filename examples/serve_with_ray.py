"""Serves a language model through OpenAI's API with Ray Serve, with one replica on each GPU.

    pip install ".[serve,torch]" "ray[serve]"
    pumice export HuggingFaceTB/SmolLM2-135M-Instruct -o lm.pumice --precision fp16
    python examples/serve_with_ray.py lm.pumice --replicas 2

Each replica loads the file, batches its own requests, and never imports PyTorch. On a cluster, put the file
where every node can reach it. Ray counts only some vendors' GPUs: start a node with --num-gpus for others.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import ray
from ray import serve
from starlette.applications import Starlette

import pumice

MAX_SEQUENCES, MAX_WAITING = 32, 32


def deployment(path: Path, replicas: int, gpus_per_replica: float, api_key: str | None) -> Any:
    def load() -> pumice.CausalLM:
        # Ray hands out GPUs by CUDA's numbers, which Vulkan ignores. This takes the two orders to agree.
        assigned = ray.get_gpu_ids()
        model = pumice.load(path, device=int(assigned[0]) if assigned else None)
        if not isinstance(model, pumice.CausalLM):
            raise TypeError(f"{path} is no language model")
        return model

    def app_of_replica() -> Starlette:
        return pumice.openai_app(load, path.name, api_key=api_key, max_sequences=MAX_SEQUENCES)

    return serve.deployment(
        serve.ingress(app_of_replica)(),
        num_replicas=replicas,
        ray_actor_options={"num_gpus": gpus_per_replica},
        max_ongoing_requests=MAX_SEQUENCES,  # Ray's default of 5 would leave a replica's batch nearly empty
        max_queued_requests=replicas * MAX_WAITING,
        logging_config={"enable_access_log": False},
    ).bind()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="a file from pumice export")
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--gpus-per-replica", type=float, default=1)
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    serve.start(http_options={"host": "127.0.0.1", "port": options.port})
    key = os.environ.get("PUMICE_API_KEY")
    app = deployment(options.model.resolve(), options.replicas, options.gpus_per_replica, key)
    serve.run(app, blocking=True)


if __name__ == "__main__":
    main()
