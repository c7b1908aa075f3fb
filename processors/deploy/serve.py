"""`serve`: loads a model, warms it, and runs the server until it is stopped."""

import contextlib
import gc
import ipaddress
import os
import signal
import socket
import threading
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from typing_extensions import Unpack

from jev_dataset.display import note
from jev_dataset.errors import JevWarning, checks_keywords, warn

from .. import methods
from ..backbones import Kind, kind_of, refuse_foreign
from ..inference.predict import path_of, paths_of
from ..options import ModelArguments, ModelOptions
from ..predictor import Model, Predictor
from ..scorers.base import needs_layout

KEY = "JEV_API_KEY"
_CONNECTIONS = 1024
_LAST_SECONDS = 5  # for the requests that are in flight at SIGTERM


@contextlib.contextmanager
def _bound(host: str, port: int) -> Iterator[socket.socket]:
    """Bind the server's socket.

    A port that is taken shows before the model loads. Nothing listens on it until the model is warm.
    """
    if not 0 <= port < 1 << 16:
        raise ValueError(f"a port is below 65,536, and {port} is not")
    with contextlib.ExitStack() as stack:
        try:
            *kind, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 comes first
            listener = stack.enter_context(socket.socket(*kind))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name != "nt")
            listener.bind(address)
        except OSError as error:
            raise OSError(f"cannot listen on {host}:{port}: {error.strerror}") from None
        yield listener


@contextlib.contextmanager
def _ending_quietly() -> Iterator[None]:
    """Let the server end without an error. uvicorn finishes its requests on SIGTERM and then raises the signal again,
    which would kill the caller.
    """
    is_main = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, lambda *_: None) if is_main else None
    try:
        yield
    finally:
        if is_main:
            signal.signal(signal.SIGTERM, before)


def _warm(predictor: Predictor) -> None:
    request = predictor.parse({"state": "Hello", "questions": predictor.questions or {"q": {"type": "noul"}}})
    for count in (1, 2):
        predictor.answer([request] * count)


@checks_keywords
def serve(
    model: Model,
    *,
    host: str = "localhost",
    port: int = 8000,
    **options: Unpack[ModelOptions],
) -> None:
    """Answer System One requests at `/v1/systemone` and OpenAI's at `/v1/decisions`, until the process is stopped.

    It needs the extra `jev-dataset[serve]`. If `JEV_API_KEY` is set, requests must bring that key.

    Args:
        model: A model, an export, a sentence encoder or a language model.
        options: For loading the model.

    >>> try:
    ...     processors.serve("data", port=0)
    ... except FileNotFoundError as error:
    ...     print(error)
    data has no jev_processor.json, so it is not a trained decision model
    """
    if missing := [name for name in ("starlette", "uvicorn", "prometheus_client") if not find_spec(name)]:
        raise OSError(f"serving needs {', '.join(missing)}: pip install 'jev-dataset[serve]'")
    import uvicorn

    from .app import Service

    model_args = ModelArguments.of({**options, "device": None} if options.get("device") == "auto" else options)
    name = path_of(model)
    kind = name and kind_of(name, model_args.hub)
    if any(needs_layout(path, model_args) for path in paths_of(model)):
        model_args = model_args.with_layout(model_args.encoding.get("option_layout") or methods.language_layouts()[0])
    elif kind in (Kind.UNKNOWN, Kind.SERVER):
        if name and os.path.isdir(name):
            refuse_foreign(name, model_args.hub)
        raise FileNotFoundError(f"{name} has no {Kind.DECISION_MODEL.value}, so it is not a trained decision model")
    with _bound(host, port) as listener:
        predictor = Predictor.open(model, model_args)
        key = os.getenv(KEY, "").strip()
        if not key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            warn(f"Anyone who can reach {host} can use this server. Set {KEY} to ask for a key.")
        with warnings.catch_warnings(), _ending_quietly():
            warnings.simplefilter("ignore", JevWarning)  # they quote requests
            _warm(predictor)
            gc.freeze()  # or each full collection would walk the libraries' objects
            settings: dict[str, Any] = {"access_log": False, "log_level": "warning", "limit_concurrency": _CONNECTIONS}
            settings["timeout_graceful_shutdown"] = _LAST_SECONDS
            note(f"Serving {predictor.name} at http://{host}:{listener.getsockname()[1]}/v1/systemone")
            uvicorn.Server(uvicorn.Config(Service(predictor, key).app(), ws="none", **settings)).run([listener])
