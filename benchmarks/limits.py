"""How quickly input over each limit is refused, and what input just below one costs, under a memory cap of 2 GB."""

import gzip
import json
import tempfile
from pathlib import Path

from . import inputs
from .memory import measure

_REFUSED = """
try:
    jev_dataset.load({path!r})
    sys.exit("it was accepted")
except jev_dataset.JevError as error:
    assert error.cause == {cause!r}, error
"""


def record(questions):
    return json.dumps({"state": "s", "questions": questions}).encode()


def cases():
    """(what it is, the file's bytes, the cause expected). Those under 64 MiB come as close to it as they can."""
    endless = gzip.compress(b"x" * (16 << 20)) * 256
    row = b'{"state": "s", "question": "?", "kind": "noul", "group_id": 1}\n'
    yield "a 4 GiB line, gzipped", gzip.compress(b'{"state": "') + endless, "record too large"
    yield "a 4 GiB element of an array, gzipped", gzip.compress(b'[{"state": "') + endless, "record too large"
    yield (
        "an array element of 4 GiB of tiny values",
        gzip.compress(b'[{"state": [') + gzip.compress(b"{}," * (5 << 20)) * 256,
        "record too large",
    )
    yield "nesting 30 million deep", b'{"state": ' + b"[" * 30_000_000 + b"]" * 30_000_000 + b"}", "nesting too deep"
    yield "2 million questions", record({str(n): {"type": "noul"} for n in range(2_000_000)}), "too many questions"
    yield (
        "5 million options",
        record({"q": {"type": "choice", "criteria": list(map(str, range(5_000_000)))}}),
        "too many options",
    )
    yield "5 million rows of one record", gzip.compress(row * 100_000) * 50, "too many questions"


def large_inputs():
    """(what it is, the file's text, the job)."""
    model = Path(__file__).parents[1] / "tests/fixtures/v1/model"

    def line(size):
        return json.dumps({"state": "word " * (size // 5), "questions": {"q": {"type": "noul", "label": True}}})

    yield "predict on a 63 MiB record", line(63 << 20), f"list(processors.predict({str(model)!r}, path, max_state=256))"
    evaluate = f"processors.evaluate({str(model)!r}, path, max_state=256)"
    yield "evaluate on 96 records of 1 MB", "\n".join(line(10**6 + 5 * n) for n in range(96)), evaluate
    array = f"[{','.join([line(17 << 20), *[line(20)] * 130_000])}]"
    yield "load an array of one 17 MiB record and 130,000 small ones", array, "jev_dataset.load(path)"


def main():
    inputs.one_core()
    for name, text, job in large_inputs():
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "data.json")).write_text(text)
            setup = f"import jev_dataset, processors; path = {str(path)!r}; " + "processors.Predictor" * ("proc" in job)
            _, cpu, peak = measure(setup, job, 2 << 30, HF_DATASETS_CACHE=folder)
            inputs.report(input=name, cpu_s=cpu, peak_mb=peak)
    for name, content, cause in cases():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "data.jsonl")
            path.write_bytes(content)
            _, cpu, peak = measure(
                "import jev_dataset", _REFUSED.format(path=str(path), cause=cause), 2 << 30, HF_DATASETS_CACHE=folder
            )
            inputs.report(input=name, cpu_s=cpu, peak_mb=peak)


if __name__ == "__main__":
    main()
