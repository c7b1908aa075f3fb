"""The server's Prometheus metrics. No label comes from a request, so their number is fixed."""

from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

from ..policy.answers import Reason
from ..policy.answers import Response as Answered

_SECONDS = [0.0005, 0.001, 0.002, 0.003, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30]


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("jev_requests", "Requests, by their status", ["status"], registry=registry)
        self.latency = Histogram(
            "jev_request_latency_seconds", "From a request to its answer", buckets=_SECONDS, registry=registry
        )
        self.batch_size = Histogram(
            "jev_batch_size", "Requests in a batch", buckets=[1, 2, 4, 8, 16, 32, 64], registry=registry
        )
        self._answers = Counter("jev_answers", "Answers", registry=registry)
        reviewed = Counter("jev_answers_reviewed", "Answers that need review", ["reason"], registry=registry)
        self._reviewed = {reason: reviewed.labels(reason) for reason in get_args(Reason)}

    def count(self, response: Answered) -> None:
        self._answers.inc(len(response["answers"]))
        for answer in response["answers"].values():
            if reason := answer.get("review_reason"):
                self._reviewed[reason].inc()
