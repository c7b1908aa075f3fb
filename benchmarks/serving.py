"""`serve` on loopback, with MiniLM and Banking77's 77 options. It needs two idle cores, and Linux.

The server has one core and the clients have the other. One client's requests alternate with the same in this process.
"""

import contextlib
import http.client
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from tests.support.processes import free_port

from . import inputs


@contextlib.contextmanager
def server(model):
    """Its port, its process, and the seconds until it was ready."""
    port, began = free_port(), time.perf_counter()
    command = [sys.executable, "-m", "processors.cli", "serve", model, "--host", "127.0.0.1", "--port", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, preexec_fn=lambda: os.sched_setaffinity(0, {0}), **quiet) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(ConnectionError):
                    client(port)("/health")
                    break
                time.sleep(0.02)
            yield port, process, time.perf_counter() - began
        finally:
            process.terminate()


def client(port):
    connection = http.client.HTTPConnection("127.0.0.1", port)

    def ask(path="/v1/systemone", body=None):
        connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"})
        content = (reply := connection.getresponse()).read()
        if reply.status != 200:
            raise RuntimeError(content)
        return content

    return ask


def seconds_of(function, *args, **kwargs):
    began = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - began


def under_load(port, bodies, clients=32):
    def work(client_bodies):
        ask = client(port)
        return [seconds_of(ask, body=body) for body in client_bodies]

    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        times = list(itertools.chain(*pool.map(work, (bodies[at::clients] for at in range(clients)))))
    return len(times) / (time.perf_counter() - began), times


def percentiles(name, times):
    return dict(zip((f"{name}_p50_ms", f"{name}_p99_ms"), (1000 * np.quantile(times, [0.5, 0.99])).tolist()))


def compare(name, model, texts, bare, batch):
    bodies = [json.dumps({"state": text}).encode() for text in texts]
    with server(model) as (port, _, ready):
        ask = client(port)
        alone = np.array(
            [(seconds_of(ask, body=body), seconds_of(bare, text)) for body, text in zip(bodies[:320], texts)]
        )[20:]
        rounds = [(*under_load(port, bodies), len(texts) / seconds_of(batch, texts)) for _ in range(3)]
    rate, _, batch_rate = zip(*rounds)
    figures = percentiles("one", alone[:, 0]) | percentiles("bare", alone[:, 1]) | percentiles("load", rounds[-1][1])
    more = 1000 * float(np.median(alone[:, 0] - alone[:, 1]))
    inputs.report(
        server=name, ready_s=ready, **figures, more_ms=more, rate=np.mean(rate), batch_rate=np.mean(batch_rate)
    )


def soak(folder, count):
    """Every request has a question of its own. The encoder is tiny, since the model's memory is not in question."""
    from tests.support.sentences import save_sentence_encoder

    with server(save_sentence_encoder(Path(folder))[0]) as (port, process, _):
        for first in range(0, count, count // 5):
            asked = [
                {"state": f"Text {n}", "questions": {f"q{n}": {"type": "choice", "criteria": [f"a{n}", f"b{n}"]}}}
                for n in range(first, first + count // 5)
            ]
            answered = len(under_load(port, [json.dumps(request).encode() for request in asked])[1])
            used = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
            inputs.report(requests=first + answered, mb=int(used) / 1024)


def main():
    parser = inputs.parser(__doc__, reference=None)
    parser.add_argument("--soak", type=int, default=100_000, help="requests for the test of memory")
    args = parser.parse_args()
    inputs.one_core()
    os.sched_setaffinity(0, {1})
    import processors

    from .quality import splits_of

    splits, texts = (
        splits_of(args.data, "banking77-10"),
        [record["state"] for record in inputs.read(args.data, "banking77", "test")[::4]],
    )
    splits = {"train": splits["train"], "validation": inputs.read(args.data, "banking77", "validation")}
    with tempfile.TemporaryDirectory() as folder:
        predict = processors.train(
            splits, inputs.ENCODER, f"{folder}/model", freeze_backbone=True, error_rate=0.05
        ).predictor
        compare("model", f"{folder}/model", texts, predict, predict)
        for name in ("onnx", "int8"):
            processors.export(predict, f"{folder}/{name}", int8=name == "int8")
            scorer = (predictor := processors.Predictor.from_pretrained(f"{folder}/{name}")).scorer

            def bare(text, scorer=scorer):
                ids = np.array([scorer.tokenizer.encode(text).ids])
                scorer.session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})

            compare(name, f"{folder}/{name}", texts, bare, predictor)
        if args.soak:
            soak(folder, args.soak)


if __name__ == "__main__":
    main()
