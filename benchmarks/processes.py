"""What a second process gains, from a JSON Lines file to encoded rows. It needs two idle cores."""

import tempfile

from . import inputs
from .memory import measure

SETUP = """
import jev_dataset
from processors import JevProcessor
from processors.tokenization import fast
processor = JevProcessor.from_backbone({tokenizer!r})
if not {fastokens}:
    fast.WORTH_STARTING = float("inf")
"""
WORK = "processor.encode_dataset(jev_dataset.load({path!r}, num_proc={procs}), num_proc={procs})"


def seconds(path, procs, fastokens):
    setup = SETUP.format(tokenizer=inputs.TOKENIZER, fastokens=fastokens)
    with tempfile.TemporaryDirectory() as cache:
        return measure(setup, WORK.format(path=path, procs=procs), HF_DATASETS_CACHE=cache)[0]


def main():
    parser = inputs.parser(__doc__, reference=None)
    parser.add_argument("--set", default="emobank", choices=inputs.SETS)
    parser.add_argument("--sizes", type=int, nargs="+", default=(20_000, 200_000, 1_000_000))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--fastokens", action="store_true")
    args = parser.parse_args()
    inputs.one_core()
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as folder:
            path = inputs.write_distinct(inputs.read_set(args.data, args.set), size, f"{folder}/data.jsonl")
            rounds = [[seconds(path, procs, args.fastokens) for procs in (None, 2)] for _ in range(args.rounds)]
        (one, two), gains = map(sum, zip(*rounds)), [one / two for one, two in rounds]
        inputs.report(
            records=size,
            one_process_s=one / args.rounds,
            two_processes_s=two / args.rounds,
            gain=one / two,
            worst_round=min(gains),
            best_round=max(gains),
        )


if __name__ == "__main__":
    main()
