"""Measures a model, its ONNX export and its export in int8.

`server` runs `serve` on loopback, with Banking77's 77 options. The server has one core and the clients have another,
and the times are by the clock, so it needs Linux and two idle cores.

`entailment` gives an NLI model's CPU time for one request, and what int8 does to its accuracy, on ten tasks of the mix.
"""

import contextlib
import http.client
import itertools
import json
import os
import random
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import processors
from processors import Predictor

from . import harness

FORMS = ("torch", "onnx", "int8")
CLIENTS = 32
WARM_UP = 20
TASKS = "snips hwu64 goemotions clickbait counterfactual-nli fever-symmetric copa poem-sentiment creak med"


def exported(predictor, form, folder):
    processors.export(predictor, folder / form, int8=form == "int8")
    return folder / form


@contextlib.contextmanager
def on_core(place):
    """Pin this thread, and the threads and processes that it starts, to one of the cores that it may use."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {sorted(cores)[place]})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def clock_seconds(port, bodies):
    """Send the bodies one after another on one connection, and return the time of each."""
    times = []
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        for body in bodies:
            began = time.perf_counter()
            connection.request("POST", "/v1/systemone", body, {"Content-Type": "application/json"})
            reply = connection.getresponse()
            content = reply.read()
            times.append(time.perf_counter() - began)
            if reply.status != 200:
                raise RuntimeError(content)
    return times


@contextlib.contextmanager
def running_server(model):
    """Give the port of a server of its own, once that listens."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "processors.cli", "serve", model, "--host", "127.0.0.1", "--port", str(port)]
    with on_core(0):
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    with process:
        try:
            while not listens(port):
                if process.poll() is not None:
                    raise RuntimeError(f"the server ended with status {process.returncode}: {command}")
                time.sleep(0.02)
            yield port
        finally:
            process.terminate()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def percentiles(times):
    return dict(zip(("p50", "p99"), 1000 * np.quantile(times, [0.5, 0.99])))


def load_test(model, bodies):
    began = time.perf_counter()
    with running_server(model) as port, on_core(-1), ThreadPoolExecutor(CLIENTS) as pool:
        ready = time.perf_counter() - began
        alone = clock_seconds(port, bodies[: WARM_UP + 300])[WARM_UP:]
        began = time.perf_counter()
        replies = pool.map(lambda client: clock_seconds(port, bodies[client::CLIENTS] * 3), range(CLIENTS))
        together = list(itertools.chain(*replies))
        rate = len(together) / (time.perf_counter() - began)
    return {
        "requests": len(together),
        "one_client_ms": percentiles(alone),
        "many_clients_ms": percentiles(together),
        "requests_a_second": rate,
        "seconds_to_start": ready,
    }


def server(args):
    train, validation, test = (harness.read(args.data, "banking77", split) for split in harness.SPLITS)
    splits = {"train": harness.first_of_each_intent(train, 10), "validation": validation}
    bodies = [json.dumps({"state": record["state"]}).encode() for record in test[::4]]
    with harness.scratch() as folder:
        run = processors.train(splits, args.backbone, folder / "torch", freeze_backbone=True, error_rate=0.05)
        for form in args.forms:
            model = folder / form if form == "torch" else exported(run.predictor, form, folder)
            yield {"form": form, **load_test(model, bodies)}


def entailment(args):
    tasks = [random.Random(0).sample(harness.read(args.data, "mix", task), args.records) for task in TASKS.split()]
    with harness.scratch() as folder:
        model = Predictor.from_pretrained(args.nli, "cpu", option_layout="entailment")
        forms = {
            form: Predictor.from_pretrained(exported(model, form, folder)) for form in args.forms if form != "torch"
        }
        # The bias is measured only once for each question, so it is no part of a request's time.
        raw = {form: predictor.with_debias(False) for form, predictor in {"torch": model, **forms}.items()}
        requests = [record for task in tasks for record in task[:3]]
        seconds = Counter()
        for record, (form, predictor) in itertools.product(requests, raw.items()):
            seconds[form] += harness.seconds(predictor, record)
        for form, total in seconds.items():
            yield {"form": form, "request_ms": 1000 * total / len(requests), "of_torch": seconds["torch"] / total}
        if "int8" in forms:
            records = list(itertools.chain(*tasks))
            result = processors.evaluate(forms["int8"], records, compare=forms.get("onnx", model), reorder=0)
            gain = {"gain": result.difference.values["accuracy"], "interval": result.difference.intervals["accuracy"]}
            yield {"form": "int8", "records": len(records), "accuracy": result.accuracy, **gain}


def main(argv=None):
    benchmark = harness.Benchmark(__doc__, server, entailment, backbone=harness.ENCODER)
    benchmark.add_argument("--nli", default=harness.NLI, help="default: %(default)s")
    benchmark.add_argument("--records", type=int, default=100, help="of each task, in `entailment`")
    benchmark.add_subset("--forms", FORMS)
    return benchmark.run(argv)


if __name__ == "__main__":
    main()
