"""What `/metrics` gives Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from pumice.llm.server.backend import Backend

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics(Collector):
    def __init__(self, backend: Backend) -> None:
        self._backend, self.registry = backend, CollectorRegistry()
        self.registry.register(self)
        self.requests = Counter(
            "pumice_requests", "Requests for completions, by their status", ["status"], registry=self.registry
        )
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts")
        self.cached_tokens = self._counter("cached_prompt_tokens", "Those that the cache had already")
        self.generated_tokens = self._counter("generated_tokens", "Tokens of replies")
        self.first_token = self._histogram("time_to_first_token_seconds", "From a request's arrival")
        self.between_tokens = self._histogram("time_between_tokens_seconds", "Within one choice")

    def collect(self) -> Iterator[Metric]:
        scheduler = self._backend.engine.scheduler
        running = len(scheduler.running)
        for name, meaning, number in (
            ("sequences_running", "Choices that hold pages", running),
            ("sequences_waiting", "Choices in the queue", max(self._backend.admitted - running, 0)),
            ("kv_pages", "Pages of the KV cache", scheduler.pool.count),
            ("kv_pages_free", "Pages that no sequence holds", scheduler.pool.free),
        ):
            yield GaugeMetricFamily(f"pumice_{name}", meaning, number)
        yield CounterMetricFamily(
            "pumice_preemptions", "Sequences that gave up their pages", scheduler.preemptions
        )

    def _counter(self, name: str, meaning: str) -> Counter:
        return Counter(f"pumice_{name}", meaning, registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"pumice_{name}", meaning, buckets=_SECONDS, registry=self.registry)
