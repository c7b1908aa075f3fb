"""`load` on Parquet in our schema, against the same 20,000 records as JSON Lines, with a cold cache."""

import tempfile
import time
from pathlib import Path

from . import inputs


def main():
    args = inputs.parser(__doc__, reference=None).parse_args()
    inputs.one_core()
    import jev_dataset

    def seconds(path):
        with tempfile.TemporaryDirectory() as cache:
            start = time.process_time()
            jev_dataset.load(path, cache_dir=cache)
            return time.process_time() - start

    for name in inputs.SETS:
        with tempfile.TemporaryDirectory() as folder:
            lines = inputs.write_distinct(inputs.read_set(args.data, name), 20_000, Path(folder, "d.jsonl"))
            jev_dataset.save(lines, parquet := Path(folder, "d.parquet"))
            as_lines, as_parquet = map(sum, zip(*((seconds(lines), seconds(parquet)) for _ in range(2))))
            inputs.report(data=name, lines_s=as_lines / 2, parquet_s=as_parquet / 2, gain=as_lines / as_parquet)


if __name__ == "__main__":
    main()
