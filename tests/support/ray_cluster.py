"""The examples for Ray, and a cluster for them on the loopback address."""

import importlib.util
from contextlib import contextmanager

import ray

from support.pages import ROOT


def example(name):
    spec = importlib.util.spec_from_file_location("example", ROOT / f"examples/{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@contextmanager
def local_cluster(monkeypatch, gpus=0):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    if gpus:  # the tests of "vk" hide them all, and Ray would refuse to count one
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    ray.init(
        "local",
        num_cpus=4,
        num_gpus=gpus,
        include_dashboard=False,
        object_store_memory=200 << 20,
        _node_ip_address="127.0.0.1",
    )
    try:
        yield
    finally:
        ray.shutdown()
