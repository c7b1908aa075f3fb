"""Time and memory from 100,000 to 1,000,000 records."""

import tempfile

from . import inputs
from .memory import measure

_LOAD = "import jev_dataset"
ENCODE = f"{_LOAD}; from processors import JevProcessor; processor = JevProcessor.from_backbone({inputs.TOKENIZER!r})"
_COMMAND = f"{_LOAD}; from processors.cli.main import main"
STEPS = {
    "load": (_LOAD, "jev_dataset.load({path!r})"),
    "validate": (_COMMAND, "assert main(['validate', {path!r}]) == 0"),
    "convert": (_COMMAND, "assert main(['convert', {path!r}, '-o', {path!r} + '.parquet']) == 0"),
    "encode": (ENCODE, "processor.encode_dataset(jev_dataset.load({path!r}))"),
}


def run_cold(setup, work, **values):
    with tempfile.TemporaryDirectory() as cache:
        return measure(setup, work.format(**values), HF_DATASETS_CACHE=cache)


def main():
    parser = inputs.parser(__doc__, reference=None)
    parser.add_argument("--set", default="emobank", choices=inputs.SETS)
    parser.add_argument("--sizes", type=int, nargs="+", default=(100_000, 1_000_000))
    args = parser.parse_args()
    inputs.one_core()
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as folder:
            path = inputs.write_distinct(inputs.read_set(args.data, args.set), size, f"{folder}/data.jsonl")
            for step, (setup, work) in STEPS.items():
                _, cpu, peak = run_cold(setup, work, path=path)
                inputs.report(step=step, records=size, cpu_s=cpu, peak_mb=peak)


if __name__ == "__main__":
    main()
