"""What follows a launch, with MiniLM: off-topic texts, new classes, corrections and drift."""

import functools
import random
import tempfile
import warnings

import numpy as np
import pandas as pd

from . import inputs

ASKED = {"state": "text", "questions": {"intent": "What does the customer want?"}}


def table(data, name, split):
    rows = inputs.read(data, name, split)
    if name == "banking77":
        rows = [{"text": record["state"], "intent": record["questions"]["intent"]["label"]} for record in rows]
    return pd.DataFrame(rows)


def trained(rows, folder, validation=None, **settings):
    import processors

    splits = {"train": rows} if validation is None else {"train": rows, "validation": validation}
    start = {} if "init_from" in settings else {"backbone": inputs.ENCODER, "questions": ASKED}
    return processors.train(splits, output_dir=folder, **start, **settings).predictor


def right(predict, rows):
    return (
        np.array([response["answers"]["intent"]["choice"] for response in predict(list(rows.text))])
        == rows.intent.to_numpy()
    )


def separation(name, predict, known, others):
    from sklearn.metrics import roc_auc_score

    responses, is_known = predict([*known, *others]), np.arange(len(known) + len(others)) < len(known)
    tops = [max(response["answers"]["intent"]["probabilities"].values()) for response in responses]
    for score, values in {
        "familiarity": [response["familiarity"] for response in responses],
        "top probability": tops,
    }.items():
        values = np.array(values)
        caught = (values[~is_known] < np.quantile(values[is_known], 0.05)).mean()
        inputs.report(pair=name, score=score, auroc=roc_auc_score(is_known, values), caught=caught)
    automated = np.array([not response["answers"]["intent"]["needs_review"] for response in responses])
    lost = np.mean(
        [response["answers"]["intent"]["review_reason"] == "unfamiliar" for response in responses[: len(known)]]
    )
    inputs.report(pair=name, others_automated=automated[~is_known].mean(), known_lost=lost)


def familiarity(data, folder):
    off_topic = list(table(data, "clinc150-off-topic", "test").text)
    for name in ("clinc150", "banking77"):
        train, validation, test = (table(data, name, split) for split in ("train", "validation", "test"))
        separation(name, trained(train, f"{folder}/{name}", validation), list(test.text), off_topic)
    out = random.Random(1).sample(sorted(set(train.intent)), 27)
    train, validation, known = (part[~part.intent.isin(out)] for part in (train, validation, test))
    predict = trained(train, f"{folder}/50", validation)
    separation("27 held out", predict, list(known.text), list(test.text[test.intent.isin(out)]))


def frozen_and_tuned(part):
    @functools.wraps(part)
    def both(data, folder):
        for frozen in (True, False):
            inputs.report(part=part.__name__, frozen=frozen, **part(data, f"{folder}/{frozen}", frozen))

    return both


@frozen_and_tuned
def new_classes(data, folder, frozen):
    """A model of 67 intents gets five examples of one more, ten times over."""
    train, validation, test = (table(data, "banking77", split) for split in ("train", "validation", "test"))
    new = sorted(set(train.intent))[3::8]
    old_train, old_validation, old_test = (part[~part.intent.isin(new)] for part in (train, validation, test))
    first = trained(old_train, f"{folder}/67", old_validation, freeze_backbone=frozen)
    sample, outcomes = old_test.iloc[::2], []
    before = right(first, sample).mean()
    for intent in new:
        further = trained(train[train.intent == intent][:5], f"{folder}/68", init_from=f"{folder}/67")
        outcomes.append((before - right(further, sample).mean(), right(further, test[test.intent == intent]).mean()))
    lost, recall = np.transpose(outcomes)
    means = {"before": before, "lost": lost.mean(), "recall": recall.mean()}
    return means | {"most_lost": lost.max(), "least_recall": recall.min()}


def drift(data, folder):
    """500 texts of the training split, with and without 50 of an intent that the model lacks.

    The held-out rows are drawn anew each time too, since a test's false alarms are over both samples.
    """
    import processors

    from .passes import cached_vectors

    train = table(data, "banking77", "train")
    new = sorted(set(train.intent))[3::8]
    pool, alarms = train[~train.intent.isin(new)].sample(frac=1, random_state=0), []
    with cached_vectors():
        predict = trained(pool[:3000], f"{folder}/drift", freeze_backbone=True)
        for draw in range(200):
            rows = pool[3000:].sample(1000, random_state=draw)
            processors.calibrate(predict, rows[:500], error_rate=0.05)
            of_intent = train[train.intent == new[draw % 10]]
            changed = pd.concat([rows[550:], of_intent.sample(50, replace=len(of_intent) < 50, random_state=draw)])
            alarms.append([processors.drift(predict, traffic[["text"]]).drifted for traffic in (rows[500:], changed)])
    inputs.report(draws=len(alarms), false_alarms=np.mean(alarms, 0)[0], found_new_intent=np.mean(alarms, 0)[1])


@frozen_and_tuned
def corrections(data, folder, frozen):
    rows, test = table(data, "banking77", "train").sample(frac=1, random_state=0), table(data, "banking77", "test")
    first = trained(rows[:2500], f"{folder}/first", freeze_backbone=frozen)
    wrong = (later := rows[2500:4500])[~right(first, later)][:100]
    further = trained(wrong, f"{folder}/further", init_from=f"{folder}/first")
    afresh = trained(pd.concat([rows[:2500], wrong]), f"{folder}/afresh", freeze_backbone=frozen)
    models = {"before": first, "further": further, "afresh": afresh}
    return {name: right(predictor, test).mean() for name, predictor in models.items()}


def main():
    parts = {measurement.__name__: measurement for measurement in (familiarity, new_classes, corrections, drift)}
    parser = inputs.parser(__doc__, reference=None)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    inputs.one_core()
    warnings.simplefilter("ignore")
    for name in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](args.data, folder)


if __name__ == "__main__":
    main()
