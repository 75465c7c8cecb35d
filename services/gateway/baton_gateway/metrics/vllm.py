"""Exports figures under vLLM's names, with the label `model_name`, for routers and autoscalers."""

from collections.abc import Iterator
from types import MappingProxyType

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from baton_gateway.fleet.roster import Roster
from baton_gateway.metrics.traffic import Traffic


class VllmCollector(Collector):
    def __init__(self, model_name: str, roster: Roster, traffic: Traffic) -> None:
        self._labels = {"model_name": model_name}
        self._roster = roster
        self._sources: MappingProxyType[str, Collector] = MappingProxyType({
            "prompt_tokens": traffic.prompt_tokens,
            "generation_tokens": traffic.generated_tokens,
            "prefix_cache_queries": traffic.prompt_tokens,
            "prefix_cache_hits": traffic.cached_tokens,
            "time_to_first_token_seconds": traffic.first_token,
            "inter_token_latency_seconds": traffic.token_gap,
            "e2e_request_latency_seconds": traffic.duration,
        })  # fmt: skip

    def collect(self) -> Iterator[Metric]:
        yield from self._load()
        for name, source in self._sources.items():
            yield from (self._renamed(metric, f"vllm:{name}") for metric in source.collect())

    def _renamed(self, metric: Metric, name: str) -> Metric:
        renamed = Metric(name, metric.documentation, metric.type)
        for sample in metric.samples:
            suffix = sample.name.removeprefix(metric.name)
            renamed.add_sample(name + suffix, sample.labels | self._labels, sample.value)
        return renamed

    def _load(self) -> Iterator[Metric]:
        """Describe the decode workers that take new requests, as if they were one engine."""
        roster = self._roster
        serving = [worker for worker in roster.ready(roster.serving_role) if not roster.is_standby(worker)]
        beats = [worker.heartbeat for worker in serving if worker.heartbeat]
        num_blocks = sum(beat.blocks_total for beat in beats)
        usage = sum(beat.blocks_in_use for beat in beats) / max(1, num_blocks)
        yield self._gauge("num_requests_running", "Choices that run", sum(beat.running for beat in beats))
        yield self._gauge("num_requests_waiting", "Choices that wait", sum(beat.waiting for beat in beats))
        yield self._gauge("kv_cache_usage_perc", "The share of KV blocks in use, from 0 to 1", usage)
        if num_blocks:
            block_size = beats[0].fingerprint.kv_format.block_size
            yield self._gauge(
                "cache_config_info",
                "Always 1",
                1,
                block_size=str(block_size),
                num_gpu_blocks=str(num_blocks),
                kv_cache_size_tokens=str(num_blocks * block_size),
            )
        preemptions = CounterMetricFamily(
            "vllm:num_preemptions", "Preempted choices", labels=list(self._labels)
        )
        total = sum(beat.counters.get("preemptions", 0) for beat in beats)
        preemptions.add_metric(list(self._labels.values()), total)
        yield preemptions

    def _gauge(self, name: str, help_text: str, value: float, **labels: str) -> Metric:
        gauge = GaugeMetricFamily(f"vllm:{name}", help_text)
        gauge.add_sample(gauge.name, labels | self._labels, value)
        return gauge
