"""A running server's HTTP interface, for everything but the load itself."""

import contextlib
import functools
import http.client
import json
import math
import time
import urllib.error
import urllib.request
from collections import defaultdict
from collections.abc import Generator, Iterator
from typing import Any

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from autotune.record import Record


class EndpointError(Exception):
    pass


class RefusedError(EndpointError):
    """The server works, and does not take this request."""


class Counters(Record):
    preemptions: float = 0
    prefix_queries: float = 0
    prefix_hits: float = 0
    running: float = 0
    waiting: float = 0
    cache_use: float = 0
    generated: float = 0
    accepted: tuple[float, ...] = ()
    """The draft tokens that were accepted at each position."""


_METRICS = {
    "vllm:num_preemptions_total": "preemptions",
    "vllm:prefix_cache_queries_total": "prefix_queries",
    "vllm:prefix_cache_hits_total": "prefix_hits",
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "vllm:kv_cache_usage_perc": "cache_use",
    "vllm:generation_tokens_total": "generated",
    "vllm:spec_decode_num_accepted_tokens_per_pos_total": "accepted",
}


def metric_samples(text: str, prefixes: tuple[str, ...]) -> list[Sample]:
    """The finite samples whose names begin so. Parsing all of vLLM's metrics would be slow."""
    families = text_string_to_metric_families(
        "\n".join(line for line in text.splitlines() if line.startswith(prefixes))
    )
    return [sample for family in families for sample in family.samples if math.isfinite(sample.value)]


class Endpoint:
    def __init__(self, url: str, api_key: str = "", patience: float = 3600) -> None:
        """A request that gets no byte for `patience` seconds fails."""
        self.url = url.rstrip("/").removesuffix("/v1")
        self.api_key, self._patience = api_key, patience
        self.last_answer, self.answers = 0.0, 0
        self._tokenized: dict[tuple[str, bool], list[int]] = {}
        # HTTP_PROXY would apply to loopback too.
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    @functools.cached_property
    def models(self) -> dict[str, int | None]:
        """The name and the context of the model, and then of its adapters."""
        try:
            listed = json.loads(self.get("/v1/models"))["data"]
            models = {str(model["id"]): int(model.get("max_model_len") or 0) or None for model in listed}
        except (ValueError, LookupError, TypeError, OverflowError):
            models = {}
        if not models:
            raise EndpointError("/v1/models names no model")
        return models

    @functools.cached_property
    def model(self) -> str:
        """The name to send in requests."""
        return next(iter(self.models))

    def get(self, path: str, timeout: float = 30) -> str:
        return self._send(path, None, timeout)

    def post(self, path: str, body: dict[str, Any]) -> Any:
        try:
            return json.loads(self._send(path, body, self._patience))
        except ValueError:
            raise EndpointError(f"{path} did not answer with JSON") from None

    def stream(self, path: str, body: dict[str, Any]) -> Generator[dict[str, Any], None, None]:
        """An empty choice once the request is taken, and then each streamed choice. Closing it cancels the request."""
        finished = False
        with self._opened(path, body | {"stream": True}, self._patience) as reply:
            yield {}
            for event in (json.loads(line[5:]) for line in reply if line.startswith((b"data: {", b"data:{"))):
                self.last_answer = time.monotonic()
                if event.get("error"):
                    raise EndpointError(f"the stream carried an error: {event['error']}")
                for choice in event.get("choices") or ():
                    finished = finished or bool(choice.get("finish_reason"))
                    yield choice
        if not finished:
            raise EndpointError("the stream ended without a finish reason")
        self.answers += 1

    def tokenize(self, text: str, special_tokens: bool = True) -> list[int]:
        if (key := (text, special_tokens)) not in self._tokenized:
            body = {"prompt": text, "add_special_tokens": special_tokens}
            self._tokenized[key] = list(self.post("/tokenize", body)["tokens"])
        return self._tokenized[key]

    def cache_tokens(self, exactly: bool = False) -> int | None:
        """The tokens that the KV cache holds, if the metrics tell. Its blocks give a figure that may be too high."""
        with contextlib.suppress(EndpointError, ValueError, LookupError):
            labels = metric_samples(self.get("/metrics"), ("vllm:cache_config_info",))[0].labels
            if exactly or "kv_cache_size_tokens" in labels:
                return int(labels["kv_cache_size_tokens"])
            return int(labels["num_gpu_blocks"]) * int(labels["block_size"])
        return None

    def counters(self) -> Counters:
        """Summed over engines; zero where the server has no metrics."""
        totals: dict[str, float] = defaultdict(float)
        with contextlib.suppress(EndpointError, ValueError):
            for sample in metric_samples(self.get("/metrics", 2), tuple(_METRICS)):
                if sample.name in _METRICS:
                    totals[sample.labels.get("position", _METRICS[sample.name])] += sample.value
        positions = sorted(filter(str.isdigit, totals), key=int)
        return Counters.model_validate(totals | {"accepted": [totals[position] for position in positions]})

    def _send(self, path: str, body: dict[str, Any] | None, timeout: float) -> str:
        with self._opened(path, body, timeout) as reply:
            text, self.last_answer = str(reply.read().decode(errors="replace")), time.monotonic()
            self.answers += body is not None
            return text

    @contextlib.contextmanager
    def _opened(self, path: str, body: dict[str, Any] | None, timeout: float) -> Iterator[Any]:
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        data = None if body is None else json.dumps({"model": self.model, **body}).encode()
        try:
            with self._opener.open(urllib.request.Request(self.url + path, data, headers), timeout=timeout) as reply:
                yield reply
        except urllib.error.HTTPError as error:
            kind = RefusedError if error.code < 500 or error.code == 501 else EndpointError
            raise kind(f"{path} answered {error.code}: {error.read(2000).decode(errors='replace')}") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise EndpointError(f"{path}: {getattr(error, 'reason', error)}") from None
