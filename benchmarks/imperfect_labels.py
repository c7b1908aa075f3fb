"""Measures what helps on Banking77 when the labels are few, skewed or wrong.

`unlabelled` labels a few random texts of each intent. The pool of unlabelled texts is none of the others; all of them;
a part whose intents have Zipf's frequencies; or all, with a fifth from CLINC150's other topics.

`rare-classes` trains with and without `class_weight`, on a draw with Zipf's frequencies.

`wrong-labels` flips 5% of the labels, and finds their share among as many top suspects, beside cleanlab's.
"""

import itertools
import random

import numpy as np
import pandas as pd

import processors

from . import harness

POOLS = ("none", "all", "unbalanced", "off-topic")
# CLINC150's intents about money have one of these in their names.
MONEY = (
    "bank|card|credit|bill|transfer|balance|pay|pin|account|transact|spend|interest|fraud|apr|exchange|limit|fee"
    "|check|deposit|401|income|tax|routing"
)


def with_pool(data, shots, pool, seed):
    """Return the labelled records, and then the unlabelled ones."""
    rng = random.Random(seed)
    records = harness.read(data, "banking77", "train")
    by_intent = {}
    for record in rng.sample(records, len(records)):
        by_intent.setdefault(harness.intent_of(record), []).append(record)
    rests = [[record["state"] for record in examples[shots:]] for examples in by_intent.values()]
    if pool == "unbalanced":
        rests = [rest[: len(rest) * 3 // rank] for rank, rest in enumerate(rng.sample(rests, len(rests)), 1)]
    texts = [] if pool == "none" else list(itertools.chain(*rests))
    if pool == "off-topic":
        others = harness.read_table(data, "clinc150", "train")
        texts += rng.sample(list(others.text[~others.intent.str.contains(MONEY)]), len(texts) // 4)
    asked = {"intent": {key: value for key, value in records[0]["questions"]["intent"].items() if key != "label"}}
    labelled = [record for examples in by_intent.values() for record in examples[:shots]]
    return labelled + [{"state": text, "questions": asked} for text in texts]


def unlabelled(args):
    test = harness.read(args.data, "banking77", args.split)
    for shots, pool, seed in itertools.product(args.shots, args.pools, args.seeds):
        records = with_pool(args.data, shots, pool, seed)
        with harness.scratch() as folder:
            run, seconds = harness.timed(processors.train, {"train": records}, args.backbone, folder / "m", seed=seed)
            accuracy = processors.evaluate(run.predictor, test, reorder=0).accuracy
        figures = {"rows": len(records), "accuracy": accuracy, "minutes": seconds / 60}
        yield {"shots": shots, "pool": pool, "seed": seed, **figures}


def skewed(rows, order, most, fewest):
    """Return the first rows of each intent: `most` of the commonest, and that over its rank of each other one."""
    sizes = {intent: max(fewest, round(most / rank)) for rank, intent in enumerate(order, 1)}
    return pd.concat([group[: sizes[intent]] for intent, group in rows.groupby("intent")])


def rare_classes(args):
    train, validation, test = (harness.read_table(args.data, "banking77", split) for split in harness.SPLITS)
    order = np.random.default_rng(0).permutation(sorted(set(train.intent)))
    splits = {"train": skewed(train, order, 160, 2), "validation": skewed(validation, order, 40, 0)}
    tests = {"macro_f1": test, "skewed_macro_f1": skewed(test, order, 80, 1)}
    for class_weight in (None, "balanced"):
        settings = {"questions": harness.INTENT_QUESTION, "freeze_backbone": True, "class_weight": class_weight}
        with harness.scratch() as folder:
            predict = processors.train(splits, args.backbone, folder / "model", **settings).predictor
            figures = {
                name: processors.evaluate(predict, rows, resamples=0, reorder=0).summary["macro_f1"]
                for name, rows in tests.items()
            }
        yield {"class_weight": class_weight, "rows": len(splits["train"]), **figures}


def cleanlab_rankings(backbone, records, intents):
    """Yield each penalty, with its ranking of the records from five folds of logistic regression."""
    from cleanlab.rank import get_label_quality_scores
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    vectors = harness.PlainEncoder(backbone)(harness.states(records))
    labels = np.array([intents.index(harness.intent_of(record)) for record in records])
    for c in (1, 10, 30):
        shares = cross_val_predict(LogisticRegression(C=c, max_iter=300), vectors, labels, cv=5, method="predict_proba")
        yield c, get_label_quality_scores(labels, shares).argsort().tolist()


def wrong_labels(args):
    records = [{**record, "id": at} for at, record in enumerate(harness.read(args.data, "banking77", "train"))]
    intents = list(records[0]["questions"]["intent"]["criteria"])
    rng = random.Random(0)
    flipped = set(rng.sample(range(len(records)), len(records) // 20))
    for at in sorted(flipped):
        question = records[at]["questions"]["intent"]
        question["label"] = rng.choice([intent for intent in intents if intent != question["label"]])
    rankings = {"review": [row["id"] for row in processors.review(records, args.backbone).rows]}
    if harness.has_peer("cleanlab"):
        rankings |= {f"cleanlab, C={c}": ranking for c, ranking in cleanlab_rankings(args.backbone, records, intents)}
    for method, ranking in rankings.items():
        yield {"method": method, "flipped": len(flipped), "found": len(flipped & set(ranking[: len(flipped)]))}


def main(argv=None):
    benchmark = harness.Benchmark(__doc__, unlabelled, rare_classes, wrong_labels, backbone=harness.ENCODER)
    benchmark.add_argument("--shots", type=int, nargs="+", default=[5, 10], help="labels of each intent")
    benchmark.add_subset("--pools", POOLS)
    benchmark.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    benchmark.add_argument("--split", default="test", help="the split that `unlabelled` scores on")
    return benchmark.run(argv)


if __name__ == "__main__":
    main()
