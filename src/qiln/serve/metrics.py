"""Prometheus metrics. The engine's counters are read at a scrape, so a token costs nothing here."""

from collections.abc import Iterator
from dataclasses import asdict

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from qiln.engine.results import Result
from qiln.serve.models.pool import Pool

_SECONDS = [mantissa * 10.0**power for power in range(-3, 3) for mantissa in (1, 2.5, 5)]
_GAUGES = {
    "running": "Sequences in the batch.",
    "waiting": "Sequences in the queue.",
    "free_pages": "KV pages that no sequence holds.",
    "total_pages": "KV pages in all.",
    "step_seconds": "How long the last step took.",
    "stalled_seconds": "How long the step in progress has run.",
    "adapters": "Adapters loaded.",
}
_COUNTERS = {
    "prompt_tokens": "Prompt tokens taken in.",
    "cached_tokens": "Prompt tokens found in the prefix cache.",
    "generated_tokens": "Tokens generated.",
    "drafted_tokens": "Tokens proposed by speculation.",
    "accepted_tokens": "Proposed tokens that were right.",
    "preemptions": "Sequences set back for want of KV pages.",
    "steps": "Engine steps.",
}


class _EngineCollector(Collector):
    def __init__(self, models: Pool) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        loaded = self._models.loaded()
        labels = ["model"] if self._models.catalogue or len(loaded) > 1 else []
        values = {
            model.name: {**asdict(model.llm.stats()), "adapters": len(model.adapters)}
            for model in loaded
        }
        for kind, meanings in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, meaning in meanings.items():
                family = kind(f"qiln_{name}", meaning, labels=labels)
                for model, own in values.items():
                    family.add_metric([model] * len(labels), own[name])
                yield family


class Metrics:
    def __init__(self, models: Pool) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_EngineCollector(models))
        ProcessCollector(registry=self.registry)
        self._responses = Counter(
            "qiln_http_responses", "HTTP responses.", ["status"], registry=self.registry
        )
        self._completions = Counter(
            "qiln_completions", "Completions ended.", ["reason"], registry=self.registry
        )
        self._first_token = self._seconds("first_token", "From submission to the first token.")
        self._token_gap = self._seconds("token_gap", "A completion's mean time between tokens.")
        self._total = self._seconds("completion", "From submission to the last token.")

    def count_response(self, status: int) -> None:
        self._responses.labels(status).inc()

    def count_completion(self, result: Result | None) -> None:
        """None stands for one that was abandoned, or that failed."""
        self._completions.labels("aborted" if result is None else result.finish_reason).inc()
        if result is not None:
            self._total.observe(result.timings.total)
            self._first_token.observe(result.timings.first_token)
            if result.timings.decode_rate:
                self._token_gap.observe(1 / result.timings.decode_rate)

    def _seconds(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"qiln_{name}_seconds", meaning, buckets=_SECONDS, registry=self.registry)
