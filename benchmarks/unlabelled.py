"""Few labels an intent of Banking77, with the other training texts left unlabelled.

The pool is all of them; or a part whose intents have Zipf's frequencies; or all, with a fifth from CLINC150's other
topics. Each seed draws its own labelled rows.
"""

import itertools
import random
import tempfile

from . import inputs

POOLS = ("none", "all", "unbalanced", "off-topic")


def records_for(data, shots, pool, seed):
    rng, by_intent = random.Random(seed), {}
    for record in rng.sample(records := inputs.read(data, "banking77", "train"), len(records)):
        by_intent.setdefault(record["questions"]["intent"]["label"], []).append(record)
    rests = [[record["state"] for record in examples[shots:]] for examples in by_intent.values()]
    if pool == "unbalanced":
        rests = [
            examples[: len(examples) * 3 // rank] for rank, examples in enumerate(rng.sample(rests, len(rests)), 1)
        ]
    texts = [] if pool == "none" else list(itertools.chain(*rests))
    if pool == "off-topic":
        texts += rng.sample(inputs.other_topics(data, "train"), len(texts) // 4)
    asked = {"intent": {key: value for key, value in records[0]["questions"]["intent"].items() if key != "label"}}
    labelled = [record for examples in by_intent.values() for record in examples[:shots]]
    return labelled + [{"state": text, "questions": asked} for text in texts]


def main():
    parser = inputs.parser(__doc__, reference=None)
    parser.add_argument("--shots", type=int, nargs="+", default=[5, 10])
    parser.add_argument("--pools", nargs="+", choices=POOLS, default=POOLS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--split", default="test")
    parser.add_argument("--freeze-backbone", action="store_true")
    args = parser.parse_args()
    inputs.one_core()
    import processors

    from .passes import timed

    for shots, pool, seed in itertools.product(args.shots, args.pools, args.seeds):
        records, options = records_for(args.data, shots, pool, seed), {"freeze_backbone": args.freeze_backbone}
        with tempfile.TemporaryDirectory() as folder:
            run, seconds = timed(processors.train, {"train": records}, inputs.ENCODER, folder, seed=seed, **options)
            evaluation = processors.evaluate(run.predictor, inputs.read(args.data, "banking77", args.split), reorder=0)
        inputs.report(
            shots=shots, pool=pool, seed=seed, rows=len(records), accuracy=evaluation.accuracy, seconds=seconds
        )


if __name__ == "__main__":
    main()
