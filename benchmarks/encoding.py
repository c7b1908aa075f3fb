"""From a JSON Lines file to encoded rows, on one core with a cold cache, against the reference and any2jev."""

import statistics
import tempfile
import time
from pathlib import Path

from . import inputs


def rate(count, work):
    start = time.process_time()
    work()
    return count / (time.process_time() - start)


def main():
    parser = inputs.parser(__doc__)
    parser.add_argument("--records", type=int, default=20_000)
    parser.add_argument("--baseline-records", type=int, default=20_000, help="the baselines are slow, and linear")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--sets", nargs="+", default=inputs.SETS)
    args = parser.parse_args()
    inputs.one_core()
    from any2jev import data as peer_data
    from any2jev import packing as peer

    import jev_dataset
    from processors import JevProcessor
    from processors.encoding import tokenizing

    program, worth = inputs.load_program(args.reference), tokenizing.WORTH_STARTING

    def once(path, threshold):
        """A new processor each time, so that setting its tokenizers up is timed too."""
        processor, tokenizing.WORTH_STARTING, kept = JevProcessor.from_backbone(inputs.TOKENIZER), threshold, []
        with tempfile.TemporaryDirectory() as cache:
            speed = rate(
                args.records,
                lambda: kept.append(processor.encode_dataset(jev_dataset.load(path, cache_dir=cache))["train"]),
            )
            return speed, kept[0][: args.baseline_records]["input_ids"], kept[0].data.nbytes / args.records

    def ours(path, threshold):
        """Several runs, since one is short enough to fall within a slow or a fast spell of the machine."""
        speeds = [once(path, threshold)[0] for _ in range(args.rounds - 1)]
        speed, ids, size = once(path, threshold)
        return statistics.harmonic_mean([*speeds, speed]), ids, size

    def compare(name, folder):
        records = inputs.read_set(args.data, name)
        path = inputs.write_distinct(records, args.records, folder / "all.jsonl")
        short = inputs.write_distinct(records, args.baseline_records, folder / "short.jsonl")
        tokenizer, rows = JevProcessor.from_backbone(inputs.TOKENIZER).tokenizer, []
        encoder = program.Encoder(tokenizer)
        reference = rate(
            args.baseline_records,
            lambda: rows.extend(encoder.encode(record)["ids"] for record in program.load_jsonl(short)),
        )
        marks = peer.delimiters_from_tokens(tokenizer, list(program.MARKERS.values()), False)
        few = inputs.write_distinct(records, min(args.baseline_records, 500), folder / "few.jsonl")
        any2jev = rate(
            min(args.baseline_records, 500),
            lambda: [
                peer.encode(tokenizer, marks, *peer_data.materialize(record)) for record in peer_data.load_jsonl(few)
            ],
        )
        (plain, ids, size), (quick, quick_ids, _) = ours(path, float("inf")), ours(path, worth)
        assert ids == quick_ids == rows, "the ids differ"
        inputs.report(
            data=name,
            reference_records_per_s=reference,
            any2jev=any2jev / reference,
            ours=plain / reference,
            with_fastokens=quick / reference,
            bytes_a_record=size,
        )

    for name in args.sets:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, Path(folder))


if __name__ == "__main__":
    main()
