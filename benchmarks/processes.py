"""What a second process gains, from a JSON Lines file to encoded rows. It needs two idle cores."""

import tempfile

from . import inputs
from .scale import ENCODE, run_cold

WITHOUT_FASTOKENS = f"{ENCODE}; from processors.tokenization import fast; fast.WORTH_STARTING = float('inf')"
WORK = "processor.encode_dataset(jev_dataset.load({path!r}, num_proc={procs}), num_proc={procs})"


def main():
    parser = inputs.parser(__doc__, reference=None)
    parser.add_argument("--set", default="emobank", choices=inputs.SETS)
    parser.add_argument("--sizes", type=int, nargs="+", default=(20_000, 200_000, 1_000_000))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--fastokens", action="store_true")
    args = parser.parse_args()
    inputs.one_core()
    setup = ENCODE if args.fastokens else WITHOUT_FASTOKENS
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as folder:
            path = inputs.write_distinct(inputs.read_set(args.data, args.set), size, f"{folder}/data.jsonl")
            rounds = [
                [run_cold(setup, WORK, path=path, procs=procs)[0] for procs in (None, 2)] for _ in range(args.rounds)
            ]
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
