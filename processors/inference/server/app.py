"""The routes. `openapi.yaml` describes them."""

import asyncio
import contextlib
import datetime
import hmac
import logging
import time
from collections.abc import AsyncIterator
from importlib.resources import files
from typing import cast

import yaml
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from jev_dataset.errors import JevError, show
from jev_dataset.records.values import encode, parse_json, repeated_keys

from ..predictor import Predictor
from .batching import MOST_WAITING, Batcher, Job
from .bodies import read_body
from .metrics import Metrics

_GONE = 499  # as nginx logs a client that hung up
_SWAGGER = "https://cdn.jsdelivr.net/npm/swagger-ui-dist@5"
_PAGE = f"""<!doctype html><title>System One</title><link rel="stylesheet" href="{_SWAGGER}/swagger-ui.css">
<div id="api"><a href="openapi.json">openapi.json</a></div><script src="{_SWAGGER}/swagger-ui-bundle.js"></script>
<script>SwaggerUIBundle({{url: "openapi.json", dom_id: "#api"}})</script>"""


def _refusal(_: Request, error: Exception) -> Response:
    refused = cast(HTTPException, error)
    return Response(encode({"detail": refused.detail}), refused.status_code, refused.headers, "application/json")


def _cause(error: Exception) -> str:
    """A request has no file and no line."""
    if not isinstance(error, JevError):
        return str(error)
    return f"question {show(error.question)}: " * (error.question is not None) + f"{error.cause}: {error.detail}"


class Service:
    def __init__(self, predictor: Predictor, key: str) -> None:
        self.predictor, self._key, self._metrics = predictor, key.encode(), Metrics()
        self._started = datetime.date.today().isoformat()

    @contextlib.asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        with contextlib.closing(Batcher(self.predictor, self._metrics.batch_size.observe)) as self.batcher:
            yield

    def app(self) -> Starlette:
        routes = [
            Route("/v1/systemone", self._system_one, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/health", self._health),
            Route("/metrics", self._scrape),
            Route(
                "/openapi.json",
                lambda _: JSONResponse(yaml.safe_load((files(__package__) / "openapi.yaml").read_bytes())),
            ),
            Route("/docs", lambda _: HTMLResponse(_PAGE)),
        ]
        return Starlette(routes=routes, exception_handlers={HTTPException: _refusal}, lifespan=self._lifespan)

    def _check_key(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
        if self._key and not (scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), self._key)):
            raise HTTPException(401, "give the server's key as a bearer token", {"WWW-Authenticate": "Bearer"})

    def _check_room(self) -> None:
        if len(self.batcher) >= MOST_WAITING:
            raise HTTPException(429, f"{MOST_WAITING} requests are waiting already", {"Retry-After": "1"})

    def _job(self, body: bytes, explain: bool) -> Job:
        try:
            asked = parse_json(text := body.decode("utf-8-sig"))
            repeated = repeated_keys(text, asked)
        except (ValueError, RecursionError) as error:
            raise HTTPException(400, _cause(error)) from None
        if repeated:
            raise HTTPException(422, f"the key {show(repeated[0])} is given twice")
        if isinstance(asked, dict):
            asked.pop("model", None)
            explain = asked.pop("explain", explain)
        if not isinstance(asked, str | dict) or not isinstance(explain, bool):
            raise HTTPException(422, "a request is a text, or an object with a `state`; its `explain` is true or false")
        return Job(*self.predictor.parse(asked), explain, asyncio.get_running_loop().create_future())

    async def _answer(self, request: Request) -> Response:
        self._check_key(request)
        self._check_room()
        body = await read_body(request)
        self._check_room()
        job = self._job(body, request.query_params.get("explain", "").lower() in ("1", "true"))
        self.batcher.add(job)
        hang_up = asyncio.ensure_future(request.receive())  # after the body, only a disconnection can come
        hang_up.add_done_callback(lambda _: self.batcher.withdraw(job))
        try:
            result = await job.result
        finally:
            hang_up.cancel()
        if result is None or isinstance(result, Exception):
            raise result or ClientDisconnect()
        if missing := [each.name for each in job.record.questions if each.name not in result["answers"]]:
            raise HTTPException(422, f"question {show(missing[0])} does not fit, even alone")
        self._metrics.count(result)
        return Response(encode(result), media_type="application/json")

    async def _system_one(self, request: Request) -> Response:
        began = time.perf_counter()
        try:
            response = await self._answer(request)
            self._metrics.latency.observe(time.perf_counter() - began)
        except ClientDisconnect:
            response = Response(status_code=_GONE)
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
        own = {"name": self.predictor.name, "description": "A typed decision model", "release_date": self._started}
        return JSONResponse({"models": [own]})

    async def _health(self, _: Request) -> Response:
        return JSONResponse({"status": "ok", "model": self.predictor.name})

    async def _scrape(self, _: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)
