"""The time and the memory of `mix`, loading included, beside loading alone. Each runs in a process with an empty cache.

Memory is the process's own, without the pages of the files that it maps.
"""

import gzip
import json
import multiprocessing
import os
import tempfile
import threading
import time
from pathlib import Path

import psutil

from . import inputs

SOURCES = 10


def job(name, files, suite, cache):
    os.environ["HF_DATASETS_CACHE"] = cache
    inputs.one_core()
    import jev_dataset

    process = psutil.Process()
    sizes = []
    done = threading.Event()

    def watch():
        while not done.wait(0.05):
            memory = process.memory_info()
            sizes.append(memory.rss - memory.shared)

    threading.Thread(target=watch).start()
    began = time.process_time()
    if name == "load":
        for path in files:
            jev_dataset.load(path)
    else:
        jev_dataset.mix(files, exclude=suite, hold_out=["snips"], derive_nouls=0.5 * (name == "mix_with_nouls"))
    done.set()
    return time.process_time() - began, max(sizes) / 2**20


def main():
    parser = inputs.parser(__doc__, reference=None)
    parser.add_argument("--records", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--jobs", nargs="+", default=["mix", "mix_with_nouls"])
    args = parser.parse_args()
    records = []
    for path in sorted((args.data / "mix").glob("*.jsonl.gz")):
        with gzip.open(path) as file:
            records += map(json.loads, file)
    suite = str(args.data / "unseen" / "*.jsonl.gz")
    for count in args.records:
        with tempfile.TemporaryDirectory() as folder:
            files = [
                inputs.write_distinct(records[number::SOURCES], count // SOURCES, Path(folder, f"{number}.jsonl"))
                for number in range(SOURCES)
            ]
            figures = {}
            for name in ("load", *args.jobs):
                with multiprocessing.get_context("spawn").Pool(1) as pool, tempfile.TemporaryDirectory() as cache:
                    figures[f"{name}_seconds"], figures[f"{name}_mib"] = pool.apply(job, (name, files, suite, cache))
            ratios = {f"{name}_ratio": figures[f"{name}_seconds"] / figures["load_seconds"] for name in args.jobs}
            inputs.report(records=count, file_mib=sum(map(os.path.getsize, files)) >> 20, **figures, **ratios)


if __name__ == "__main__":
    main()
