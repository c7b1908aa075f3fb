"""Measures time and peak memory on a large corpus of distinct EmoBank-shaped records. It needs Linux.

`steps` runs each step in a new process with a cold cache, and gives its CPU seconds. `shards` runs a job of two shards
on one worker and on two, and gives its rate by the clock, so it needs two idle cores.
"""

import importlib
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jev_dataset
import processors

from . import harness

SOURCES = 10


def step_seconds(step, folder, args):
    """Return the CPU seconds of one step, without its imports."""
    files = sorted(map(str, folder.glob("*.jsonl")))
    for module in ("loading", "saving", "corpus.audit", "corpus.mixing"):
        importlib.import_module(f"jev_dataset.{module}")
    processor = processors.JevProcessor.from_backbone(args.backbone) if step == "encode" else None
    work = {
        "load": lambda: jev_dataset.load(files),
        "validate": lambda: jev_dataset.validate(files).ok,
        "convert": lambda: jev_dataset.save(files, folder / "all.parquet"),
        "load Parquet": lambda: jev_dataset.load(folder / "all.parquet"),
        "encode": lambda: processor.encode_dataset(jev_dataset.load(files)),
        "mix": lambda: jev_dataset.mix(files, exclude=str(args.data / "unseen" / "*.jsonl.gz"), derive_nouls=0.5),
    }
    with harness.scratch():
        result, seconds = harness.timed(work[step])
    assert result, f"{step} failed"
    return seconds


def steps(args):
    records = harness.read_shuffled(args.data, "emobank")
    for size in args.sizes:
        with harness.scratch() as folder:
            count = size // SOURCES
            for number in range(SOURCES):
                harness.write_distinct(records[number::SOURCES], count, folder / f"{number}.jsonl", number * count)
            for step in ("load", "validate", "convert", "load Parquet", "encode", "mix"):
                seconds, peak = harness.in_new_process(step_seconds, step, folder, args)
                yield {"step": step, "records": size, "seconds": seconds, "peak_mib": peak}


def save_teacher(records, tokenizer, folder):
    """Save a teacher that is as cheap as one can be, so that the job's own work shows."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(**shape, vocab_size=len(tokenizer))
    transformers.BertModel(config).save_pretrained(folder / "backbone")
    tokenizer.save_pretrained(folder / "backbone")
    options = {"option_layout": "bi-encoder", "freeze_backbone": True}
    processors.train(records[:200], folder / "backbone", folder / "teacher", **options)


def run_shard(job, folder, output, index):
    shard = {"num_shards": 2, "shard_index": index}
    if job == "convert":
        jev_dataset.save(folder / "data.jsonl", output, **shard)
    else:
        processors.label(folder / "teacher", folder / "data.parquet", output, **shard)


def shards(args):
    records = harness.read_shuffled(args.data, "emobank")
    size = max(args.sizes)
    with harness.scratch() as folder:
        save_teacher(records, args.encoder, folder)
        jev_dataset.save(harness.write_distinct(records, size, folder / "data.jsonl"), folder / "data.parquet")
        for job in ("convert", "label"):
            for indices in ([None], [0, 1]):  # a worker with no index takes all the shards
                output = folder / f"{job}-{len(indices)}"
                began = time.monotonic()
                with ThreadPoolExecutor() as pool:
                    workers = list(pool.map(partial(harness.in_new_process, run_shard, job, folder, output), indices))
                seconds = time.monotonic() - began
                written = len(jev_dataset.load(output, split="train"))
                yield {
                    "job": job,
                    "workers": len(indices),
                    "records": written,
                    "records_a_second": written / seconds,
                    "peak_mib": max(peak for _, peak in workers),
                }


def main(argv=None):
    benchmark = harness.Benchmark(__doc__, steps, shards, backbone=harness.TOKENIZER)
    benchmark.add_argument("--encoder", default=harness.ENCODER, help="whose tokenizer the teacher has")
    benchmark.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000], help="in records")
    return benchmark.run(argv)


if __name__ == "__main__":
    main()
