"""Times the way from a JSON Lines file to encoded sequences, with a cold cache, beside the reference and any2jev.

The contestants take turns, which spreads the machine's slow spells evenly. Our ids are checked against the reference's.
"""

import math
from collections import Counter
from unittest import mock

import jev_dataset
from processors import JevProcessor
from processors.encoding import tokenizing

from . import harness


def ours(args, path, worth_starting):
    """Return the seconds, the first ids and the bytes. The processor is new, so that starting `fastokens` is timed."""
    processor = JevProcessor.from_backbone(args.backbone)
    with harness.scratch(), mock.patch.object(tokenizing, "WORTH_STARTING", worth_starting):
        encoded, seconds = harness.timed(lambda: processor.encode_dataset(jev_dataset.load(path))["train"])
        return seconds, encoded[: args.baseline_records]["input_ids"], encoded.data.nbytes


def reference(program, tokenizer, path):
    encoder = program.Encoder(tokenizer)
    return harness.timed(lambda: [encoder.encode(record)["ids"] for record in program.load_jsonl(path)])


def any2jev(program, tokenizer, path):
    from any2jev import data, packing

    markers = packing.delimiters_from_tokens(tokenizer, list(program.MARKERS.values()), False)
    return harness.seconds(
        lambda: [packing.encode(tokenizer, markers, *data.materialize(record)) for record in data.load_jsonl(path)]
    )


def compare(args, records, folder):
    path = harness.write_distinct(records, args.records, folder / "all.jsonl")
    short = harness.write_distinct(records, args.baseline_records, folder / "short.jsonl")
    tokenizer = JevProcessor.from_backbone(args.backbone).tokenizer
    contestants = {"ours": math.inf}
    if harness.has_peer("fastokens"):
        contestants["with_fastokens"] = tokenizing.WORTH_STARTING
    has_any2jev = args.reference and harness.has_peer("any2jev")
    seconds_a_record = Counter()
    wanted = None
    for _ in range(args.rounds):
        if args.reference:
            wanted, seconds = reference(args.reference, tokenizer, short)
            seconds_a_record["reference"] += seconds / args.baseline_records
        for name, worth_starting in contestants.items():
            seconds, ids, size = ours(args, path, worth_starting)
            seconds_a_record[name] += seconds / args.records
            wanted = wanted or ids
            assert ids == wanted, "the ids differ"
        if has_any2jev:
            seconds_a_record["any2jev"] += any2jev(args.reference, tokenizer, short) / args.baseline_records
    rates = {name: args.rounds / total for name, total in seconds_a_record.items()}
    figures = {"records_a_second": rates, "bytes_a_record": size / args.records}
    if args.reference:
        figures["of_reference"] = {name: rate / rates["reference"] for name, rate in rates.items()}
    return figures


def encoding(args):
    for name in args.sets:
        with harness.scratch() as folder:
            yield {"data": name, **compare(args, harness.read_shuffled(args.data, name), folder)}


def main(argv=None):
    benchmark = harness.Benchmark(__doc__, encoding, backbone=harness.TOKENIZER)
    benchmark.add_reference()
    benchmark.add_subset("--sets", harness.SPEED_SETS)
    benchmark.add_argument("--records", type=int, default=20_000)
    benchmark.add_argument("--baseline-records", type=int, default=1000, help="the baselines are slow, and linear")
    benchmark.add_argument("--rounds", type=int, default=3)
    return benchmark.run(argv)


if __name__ == "__main__":
    main()
