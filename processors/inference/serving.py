"""`serve`: starts `transformers serve` on one of our models, without its cap of 26 options."""

import json
import os
import signal
import subprocess
import sys
import threading
from importlib.util import find_spec

from jev_dataset.io.outputs import PathLike

from ..backbones.files import check_reachable, find_file
from ..backbones.kinds import Kind, kind_of
from ..encoding.jev import JevProcessor


def _check(model: str) -> None:
    if kind_of(model) is not Kind.DECISION_MODEL:
        check_reachable(model, JevProcessor.file_name)
        raise FileNotFoundError(f"{model} has no {JevProcessor.file_name}, so it is not a trained decision model")
    if find_file(model, "adapter_config.json"):
        advice = "merge it with Predictor.from_pretrained(ADAPTER).save_pretrained(DIR)"
        raise ValueError(f"the server cannot load an adapter; {advice}")
    if not (find_spec("transformers.decision") and find_spec("fastapi") and find_spec("uvicorn")):
        raise OSError("serving needs transformers 5.27 or later, with its extra: pip install 'transformers[serving]'")


def serve(
    model: PathLike, *, host: str = "localhost", port: int = 8000, device: str = "auto", trust_remote_code: bool = False
) -> None:
    """Answer System One requests at `/v1/systemone`, until the process is stopped.

    >>> try:
    ...     processors.serve("data", port=8000)
    ... except FileNotFoundError as error:
    ...     print(error)
    data has no jev_processor.json, so it is not a trained decision model
    """
    _check(name := os.fspath(model))
    options = {"host": host, "port": port, "device": device, "trust_remote_code": trust_remote_code}
    # The server loads a model in a spawned process, which knows our class only if the main module registers it.
    with subprocess.Popen([sys.executable, "-m", __name__, json.dumps({"force_model": name, **options})]) as server:
        is_main = threading.current_thread() is threading.main_thread()
        before = signal.signal(signal.SIGTERM, lambda *_: server.terminate()) if is_main else None
        try:
            status = server.wait()
        finally:
            server.terminate()
            if is_main:
                signal.signal(signal.SIGTERM, before)
    if status > 0:
        raise OSError(f"the server stopped with status {status}")


if __name__ in ("__main__", "__mp_main__"):
    from .pipeline import Prompts

if __name__ == "__main__":
    from transformers.cli.serve import Serve

    _options = json.loads(sys.argv[1])
    Serve(decision_config=Prompts.uncapped(_options["force_model"]), **_options)
