"""The server's routes, which `openapi.yaml` describes, with their limits on a body and their Prometheus metrics."""

import asyncio
import contextlib
import datetime
import gzip
import hmac
import io
import logging
import sys
import time
import uuid
import zlib
from collections.abc import AsyncIterator, Callable, Mapping
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple, cast, get_args

import yaml
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jev_dataset.errors import JevError, show
from jev_dataset.io import decisions
from jev_dataset.records.values import Json, encode, parse_json, repeated_keys

from ..artifacts.policy import Reason
from ..artifacts.policy import Response as Answered
from ..encoding.identity import question_key
from ..predictor import Predictor
from .batching import MOST_WAITING, Batcher, Job, is_large

_BUCKET_SECONDS = [0.0005, 0.001, 0.002, 0.003, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30]
_DECISIONS = "/v1/decisions"
_REQUEST_IDS = ("x-typesafe-request-id", "x-request-id")
_GONE = 499  # as nginx logs a client that hung up
_PARSED_AT_ONCE = 1 << 15  # bytes; a larger body is parsed in a thread, so that other requests go on
_SWAGGER = "https://cdn.jsdelivr.net/npm/swagger-ui-dist@5"
_PAGE = f"""<!doctype html><title>System One</title><link rel="stylesheet" href="{_SWAGGER}/swagger-ui.css">
<div id="api"><a href="openapi.json">openapi.json</a></div><script src="{_SWAGGER}/swagger-ui-bundle.js"></script>
<script>SwaggerUIBundle({{url: "openapi.json", dom_id: "#api"}})</script>"""


if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MOST_BYTES = 4 << 20
_BODY_SECONDS = 30
_DECODERS = {"gzip": gzip.open, "zstd": zstd.open}


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise HTTPException(413, f"the body passes the limit of {MOST_BYTES >> 20} MiB")


async def _received(request: Request) -> bytes:
    body = bytearray()
    async for part in request.stream():
        _check_size(len(body) + len(part))
        body += part
    return bytes(body)


async def read_body(request: Request) -> bytes:
    encoding = request.headers.get("content-encoding", "").strip().lower().removeprefix("identity")
    if encoding and encoding not in _DECODERS:
        raise HTTPException(415, f"a body may be compressed with {' or '.join(_DECODERS)}")
    _check_size(int(request.headers.get("content-length", 0)))
    try:
        body = await asyncio.wait_for(_received(request), _BODY_SECONDS)
        if encoding:
            with _DECODERS[encoding](io.BytesIO(body)) as file:  # type: ignore[operator]
                _check_size(len(body := file.read(MOST_BYTES + 1)))
    except asyncio.TimeoutError:
        raise HTTPException(408, f"the body did not arrive within {_BODY_SECONDS} seconds") from None
    except (OSError, EOFError, zlib.error, zstd.ZstdError):
        raise HTTPException(400, f"the body is not valid {encoding}") from None
    return body


class ServerMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("jev_requests", "Requests, by their status", ["status"], registry=registry)
        self.latency = Histogram(
            "jev_request_latency_seconds", "From a request to its answer", buckets=_BUCKET_SECONDS, registry=registry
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


def _refusal(request: Request, error: Exception) -> Response:
    """Return an error in the form of the route's API. OpenAI's answers 400 to every request that it cannot use."""
    refused = cast(HTTPException, error)
    if request.url.path == _DECISIONS:
        status = 400 if refused.status_code == 422 else refused.status_code
        kind = "server_error" if status >= 500 else "invalid_request_error"
        code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status)
        body = {"error": {"message": refused.detail, "type": kind, "param": None, "code": code}}
        return Response(encode(body), status, refused.headers, "application/json")
    return Response(encode({"detail": refused.detail}), refused.status_code, refused.headers, "application/json")


def _cause(error: Exception) -> str:
    """Say what is wrong with a request. A request has no file and no line."""
    if not isinstance(error, JevError):
        return str(error)
    return f"question {show(error.question)}: " * (error.question is not None) + f"{error.cause}: {error.detail}"


def _with_request_id(app: ASGIApp) -> ASGIApp:
    """Give every response the headers by which the official clients name a request."""

    async def identified(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(dict.fromkeys(_REQUEST_IDS, str(uuid.uuid4())))
            await send(message)

        await app(scope, receive, send_with_id)

    return identified


class Api(NamedTuple):
    """How a route's request becomes a System One request, and how the response to that is written for it."""

    read: Callable[[Any], Json]
    write: Callable[[Any, Mapping[str, Any]], object]


def _read_decisions(request: Json) -> Json:
    if not (isinstance(request, dict) and decisions.is_request(request)):
        raise HTTPException(422, "a request is an object with an `input`, and a list of `questions`")
    if not request["questions"]:
        raise HTTPException(422, "the list of `questions` is empty")
    return decisions.read(request)


_SYSTEM_ONE = Api(lambda request: request, lambda _, response: response)
_OPENAI = Api(_read_decisions, decisions.write_response)


class Service:
    def __init__(self, predictor: Predictor, key: str) -> None:
        self.predictor = predictor
        self._key = key.encode()
        self._metrics = ServerMetrics()
        self._built_in = set(map(question_key, predictor.question_set.by_name().values()))
        self._started = datetime.date.today().isoformat()
        self._created = int(time.time())

    @contextlib.asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        with contextlib.ExitStack() as stack:
            self.batcher = Batcher(self.predictor, self._metrics.batch_size.observe)
            self.slow_batcher = Batcher(self.predictor, self._metrics.batch_size.observe)
            for batcher in (self.batcher, self.slow_batcher):
                stack.enter_context(self.predictor.scorer.interruptible(batcher.check_wanted))
                stack.callback(batcher.close)
            yield

    def app(self) -> Starlette:
        routes = [
            Route("/v1/systemone", partial(self._post, _SYSTEM_ONE), methods=["POST"]),
            Route(_DECISIONS, partial(self._post, _OPENAI), methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/health", self._health),
            Route("/metrics", self._scrape),
            Route(
                "/openapi.json",
                lambda _: JSONResponse(yaml.safe_load((files(__package__) / "openapi.yaml").read_bytes())),
            ),
            Route("/docs", lambda _: HTMLResponse(_PAGE)),
        ]
        handlers = {HTTPException: _refusal}
        return Starlette(
            routes=routes,
            middleware=[Middleware(_with_request_id)],
            exception_handlers=handlers,
            lifespan=self._lifespan,
        )

    def _check_key(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
        if self._key and not (scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), self._key)):
            raise HTTPException(401, "give the server's key as a bearer token", {"WWW-Authenticate": "Bearer"})

    def _check_room(self, batcher: Batcher) -> None:
        if len(batcher) >= MOST_WAITING:
            raise HTTPException(429, f"{MOST_WAITING} requests are waiting already", {"Retry-After": "1"})

    def _job(self, api: Api, body: bytes, explain: bool, loop: asyncio.AbstractEventLoop) -> tuple[Json, Job, Batcher]:
        """Return a request, its job, and the queue for that."""
        try:
            given = parse_json(text := body.decode("utf-8-sig"))
            repeated = repeated_keys(text, given)
        except (ValueError, RecursionError) as error:
            raise HTTPException(400, _cause(error)) from None
        if repeated:
            raise HTTPException(422, f"the key {show(repeated[0])} is given twice")
        if isinstance(asked := api.read(given), dict):
            asked.pop("model", None)
            explain = asked.pop("explain", explain)
        if not isinstance(asked, str | dict) or not isinstance(explain, bool):
            raise HTTPException(422, "a request is a text, or an object with a `state`; its `explain` is true or false")
        record, size = self.predictor.parse(asked)
        batcher = self.slow_batcher if is_large(record, self._built_in) else self.batcher
        return given, Job(record, size, explain, loop.create_future()), batcher

    async def _answer(self, api: Api, request: Request) -> Response:
        self._check_key(request)
        self._check_room(self.batcher)
        body = await read_body(request)
        explain = request.query_params.get("explain", "").lower() in ("1", "true")
        loop = asyncio.get_running_loop()
        if len(body) > _PARSED_AT_ONCE:
            given, job, batcher = await asyncio.to_thread(self._job, api, body, explain, loop)
        else:
            given, job, batcher = self._job(api, body, explain, loop)
        self._check_room(batcher)
        batcher.add(job)
        hang_up = asyncio.ensure_future(request.receive())  # after the body, only a disconnection can come
        hang_up.add_done_callback(lambda _: batcher.withdraw(job))
        try:
            result = await job.result
        finally:
            hang_up.cancel()
        if result is None or isinstance(result, Exception):
            raise result or ClientDisconnect()
        if missing := [question.name for question in job.record.questions if question.name not in result["answers"]]:
            raise HTTPException(422, f"question {show(missing[0])} does not fit, even alone")
        self._metrics.count(result)
        return Response(encode(api.write(given, result)), media_type="application/json")

    async def _post(self, api: Api, request: Request) -> Response:
        began = time.perf_counter()
        try:
            response = await self._answer(api, request)
            self._metrics.latency.observe(time.perf_counter() - began)
        except ClientDisconnect:
            response = Response(status_code=_GONE)
        except asyncio.CancelledError:
            response = _refusal(request, HTTPException(503, "the server is stopping"))
        except HTTPException as error:
            response = _refusal(request, error)
        except ValueError as error:
            response = _refusal(request, HTTPException(422, _cause(error)))
        except Exception as error:  # its message may hold the request's text, so only the client gets that
            logging.getLogger("uvicorn.error").error("A request failed with %s.", type(error).__name__)
            response = _refusal(request, HTTPException(500, f"{type(error).__name__}: {error}"))
        self._metrics.requests.labels(response.status_code).inc()
        return response

    async def _models(self, request: Request) -> Response:
        self._check_key(request)
        model = {"name": self.predictor.name, "description": "A typed decision model", "release_date": self._started}
        listed = {"id": self.predictor.name, "object": "model", "created": self._created, "owned_by": "jev-dataset"}
        return JSONResponse({"models": [model], "object": "list", "data": [listed]})

    async def _health(self, _: Request) -> Response:
        return JSONResponse({"status": "ok", "model": self.predictor.name})

    async def _scrape(self, _: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)
