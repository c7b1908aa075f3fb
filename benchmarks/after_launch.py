"""Measures what follows a launch: off-topic texts, new classes, corrections and drift."""

import random

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import processors

from . import harness

HELD_OUT_INTENTS = 27
FIRST_ROWS = 2500  # of the model that gets corrections
DRIFT_ROWS = 3000  # of the model that watches for drift
TRAFFIC = 500


def tables(args, name="banking77"):
    return [harness.read_table(args.data, name, split) for split in harness.SPLITS]


def new_intents(train):
    return sorted(set(train.intent))[3::8]


def trained(args, folder, rows, validation=None, **settings):
    splits = {"train": rows} if validation is None else {"train": rows, "validation": validation}
    start = {} if "init_from" in settings else {"backbone": args.backbone, "questions": harness.INTENT_QUESTION}
    return processors.train(splits, output_dir=folder, **start, **settings).predictor


def is_right(predict, rows):
    given = [response["answers"]["intent"]["choice"] for response in predict(list(rows.text))]
    return rows.intent.to_numpy() == given


def separation(args, train, validation, known, others):
    """Train a model, and say how well each of two scores tells the `known` texts from the `others`."""
    with harness.scratch() as folder:
        responses = trained(args, folder / "model", train, validation)([*known, *others])
    answers = [response["answers"]["intent"] for response in responses]
    is_known = np.arange(len(answers)) < len(known)
    scores = {
        "familiarity": [response["familiarity"] for response in responses],
        "top_probability": [max(answer["probabilities"].values()) for answer in answers],
    }
    return {
        "auroc": {name: roc_auc_score(is_known, values) for name, values in scores.items()},
        "others_automated": np.mean([not answer["needs_review"] for answer in answers[len(known) :]]),
        "known_unfamiliar": np.mean([answer["review_reason"] == "unfamiliar" for answer in answers[: len(known)]]),
    }


def off_topic(args):
    far = harness.read_table(args.data, "clinc150-off-topic", "test").text
    for name in ("clinc150", "banking77"):
        train, validation, test = tables(args, name)
        yield {"known": name, "others": "off topic", **separation(args, train, validation, test.text, far)}
    out = random.Random(1).sample(sorted(set(train.intent)), HELD_OUT_INTENTS)
    near = test.text[test.intent.isin(out)]
    train, validation, test = (table[~table.intent.isin(out)] for table in (train, validation, test))
    yield {"known": "banking77", "others": "other intents", **separation(args, train, validation, test.text, near)}


def new_classes(args):
    """Give a model of 67 intents five examples of one more, ten times over."""
    train, validation, test = tables(args)
    new = new_intents(train)
    old_train, old_validation, old_test = (table[~table.intent.isin(new)] for table in (train, validation, test))
    sample = old_test.iloc[::2]
    lost = []
    recall = []
    with harness.scratch() as folder:
        before = is_right(trained(args, folder / "first", old_train, old_validation), sample).mean()
        for intent in new:
            further = trained(args, folder / "further", train[train.intent == intent][:5], init_from=folder / "first")
            lost.append(before - is_right(further, sample).mean())
            recall.append(is_right(further, test[test.intent == intent]).mean())
    means = {"before": before, "lost": np.mean(lost), "recall": np.mean(recall)}
    yield {**means, "most_lost": max(lost), "least_recall": min(recall)}


def corrections(args):
    """Give a model 100 other rows that it had got wrong."""
    train, _, test = tables(args)
    rows = train.sample(frac=1, random_state=0)
    earlier = rows[:FIRST_ROWS]
    later = rows[FIRST_ROWS:][:2000]
    with harness.scratch() as folder:
        models = {"before": trained(args, folder / "first", earlier)}
        wrong = later[~is_right(models["before"], later)][:100]
        models["further"] = trained(args, folder / "further", wrong, init_from=folder / "first")
        models["afresh"] = trained(args, folder / "afresh", pd.concat([earlier, wrong]))
        figures = {name: is_right(predict, test).mean() for name, predict in models.items()}
    yield {"corrections": len(wrong), **figures}


def drift(args):
    """Show a frozen model texts of the training split, with and without a tenth from an intent that it lacks.

    The held-out rows are drawn anew each time too, since a test's false alarms are over both samples.
    """
    train = harness.read_table(args.data, "banking77", "train")
    new = new_intents(train)
    pool = train[~train.intent.isin(new)].sample(frac=1, random_state=0)
    tenth = TRAFFIC // 10
    alarms = []
    with harness.scratch() as folder, harness.cached_vectors():
        predict = trained(args, folder / "model", pool[:DRIFT_ROWS], freeze_backbone=True)
        for draw in range(args.draws):
            rows = pool[DRIFT_ROWS:].sample(2 * TRAFFIC, random_state=draw)
            processors.calibrate(predict, rows[:TRAFFIC], error_rate=0.05)
            usual = rows[TRAFFIC:]
            of_intent = train[train.intent == new[draw % len(new)]]
            added = of_intent.sample(tenth, replace=len(of_intent) < tenth, random_state=draw)
            changed = pd.concat([usual[tenth:], added])
            alarms.append([processors.drift(predict, traffic[["text"]]).drifted for traffic in (usual, changed)])
    false_alarms, found = np.mean(alarms, 0)
    yield {"draws": len(alarms), "false_alarms": false_alarms, "found": found}


def main(argv=None):
    benchmark = harness.Benchmark(__doc__, off_topic, new_classes, corrections, drift, backbone=harness.ENCODER)
    benchmark.add_argument("--draws", type=int, default=200, help="of traffic, in `drift`")
    return benchmark.run(argv)


if __name__ == "__main__":
    main()
