"""Sharded jobs on one worker and on two: the rate by the clock, each worker's peak memory, and the journal's size."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from . import inputs

_SHARDS = 2


def run(arguments, workers, watched):
    """Return the seconds, the most memory of any worker without mapped files, and the most bytes of hidden files."""
    command = [sys.executable, "-m", "processors.cli", *map(str, arguments), "--num-shards", str(_SHARDS)]
    began = time.monotonic()
    ranks = [{"RANK": str(rank), "WORLD_SIZE": str(workers)} for rank in range(workers)]
    running = [psutil.Popen(command, env=os.environ | rank, stdout=subprocess.DEVNULL) for rank in ranks]
    peak = 0
    journals = {}
    while alive := [process for process in running if process.poll() is None]:
        try:
            peak = max(peak, *(process.memory_info().rss - process.memory_info().shared for process in alive))
            journals |= {path.name: path.stat().st_size for path in watched.glob(".*.journal")}
        except (psutil.Error, FileNotFoundError):  # it has just ended
            continue
        time.sleep(0.1)
    assert not any(process.returncode for process in running)
    return time.monotonic() - began, peak / 2**20, sum(journals.values())


def main():
    parser = inputs.parser(__doc__, reference=None)
    parser.add_argument("--sizes", type=int, nargs="+", default=(100_000, 1_000_000))
    parser.add_argument("--jobs", nargs="+", default=("convert", "label"))
    args = parser.parse_args()
    inputs.one_core()
    import transformers

    import jev_dataset
    import processors

    records = inputs.read_set(args.data, "emobank")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # The teacher is as cheap as one can be, so that the job's own work shows.
        tokenizer = transformers.AutoTokenizer.from_pretrained(inputs.ENCODER)
        shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
        transformers.BertModel(transformers.BertConfig(**shape)).save_pretrained(folder / "backbone")
        tokenizer.save_pretrained(folder / "backbone")
        options = {"option_layout": "bi-encoder", "freeze_backbone": True}
        processors.train(records[:200], folder / "backbone", folder / "teacher", **options)
        for size in args.sizes:
            jev_dataset.save(inputs.write_distinct(records, size, folder / "data.jsonl"), folder / "data.parquet")
            jobs = {
                "convert": ["convert", folder / "data.jsonl"],
                "label": ["label", folder / "teacher", folder / "data.parquet"],
            }
            for job in args.jobs:
                outputs = [folder / f"{job}-{size}-{workers}" for workers in (1, 2)]
                one, two = (run([*jobs[job], "-o", out], workers, out) for workers, out in enumerate(outputs, 1))
                written = sum(path.stat().st_size for path in outputs[1].glob("*.parquet"))
                rates = {"one_per_s": size / one[0], "two_per_s": size / two[0], "ratio": one[0] / two[0]}
                sizes = {"output_mb": written / 2**20, "journal_to_output": two[2] / written}
                inputs.report(job=job, records=size, **rates, peak_mb=two[1], **sizes)


if __name__ == "__main__":
    main()
