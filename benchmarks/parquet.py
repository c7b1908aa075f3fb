"""Parquet in our schema: `load` against JSON Lines, and the other readers' time as a multiple of `load`'s."""

import tempfile
import time
from pathlib import Path

from . import inputs


def seconds(function, *args, **options):
    """The least of three runs, each with a cold cache."""
    import datasets

    timings = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            datasets.config.HF_DATASETS_CACHE, start = Path(cache), time.process_time()
            function(*args, **options)
            timings.append(time.process_time() - start)
    return min(timings)


def as_predict_reads(path):
    from jev_dataset.reader import Reader

    reader = Reader(path)
    reader.labels = "ignored"
    return sum(map(len, reader.tables("train")))


def main():
    args = inputs.parser(__doc__, reference=None).parse_args()
    inputs.one_core()
    import jev_dataset

    for name in inputs.SETS:
        with tempfile.TemporaryDirectory() as folder:
            lines = inputs.write_distinct(inputs.read_set(args.data, name), 20_000, Path(folder, "d.jsonl"))
            jev_dataset.save(lines, parquet := Path(folder, "d.parquet"))
            load = seconds(jev_dataset.load, parquet)
            inputs.report(
                data=name,
                load_s=load,
                json_lines=seconds(jev_dataset.load, lines) / load,
                validate=seconds(jev_dataset.validate, parquet) / load,
                convert=seconds(jev_dataset.save, parquet, Path(folder, "out.parquet")) / load,
                convert_to_lines=seconds(jev_dataset.save, parquet, Path(folder, "out.jsonl")) / load,
                predict=seconds(as_predict_reads, parquet) / load,
            )


if __name__ == "__main__":
    main()
