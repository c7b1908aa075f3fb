"""Quality against CPU time: ours beside frozen embeddings with logistic regression, and beside SetFit.

Each time runs from the records to the scored test split, on one core and with a cold cache. Each row also times a
pass (see `passes`), which is the unit of `passes` in the output.
"""

import importlib
import itertools
import json
import tempfile
from collections import Counter
from pathlib import Path

from . import inputs

# name: (data set, records of each intent)
ROWS = {
    "banking77-5": ("banking77", 5),
    "banking77-10": ("banking77", 10),
    "banking77": ("banking77", None),
    "nlupp-banking": ("nlupp-banking", None),
    "emobank": ("emobank", None),
}
OURS = {
    "frozen": {"freeze_backbone": True},
    "default": {},
    "fp32": {"bf16": False},
    "isolated": {"option_layout": "isolated"},
}
SETFIT_PAIRS = {True: 3200, False: 8000}  # with few labels, and with all


def splits_of(data, row):
    """A few-shot row has the first records of each intent, and no validation split."""
    name, shots = ROWS[row]
    splits = {split: inputs.read(data, name, split) for split in ("train", "validation", "test")}
    if shots:
        seen, first = Counter(), []
        for record in splits["train"]:
            seen[intent := record["questions"]["intent"]["label"]] += 1
            first += [record] * (seen[intent] <= shots)
        splits = {"train": first, "test": splits["test"]}
    return splits


def states(records):
    from processors.encoding.prompts import render

    return [render(record["state"]) for record in records]


def figures(summary):
    by_type = summary["by"]["type"]
    wanted = {"accuracy": ("choice", "accuracy"), "f1": ("noul", "f1"), "score_nll": ("score", "nll")}
    metrics = {name: by_type[kind][metric] for name, (kind, metric) in wanted.items() if kind in by_type}
    return {**metrics, "ece": summary["ece"]}


def with_logistic_regression(embed, splits):
    """A regression for each question, with C chosen on the validation split if there is one. Votes are weights."""
    import numpy as np
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import f1_score

    vectors = {name: np.asarray(embed(states(records))) for name, records in splits.items()}
    results_by_type = {"choice": [], "noul": [], "score": []}
    for name, first in splits["train"][0]["questions"].items():
        options = [False, True] if first["type"] == "noul" else list(first["criteria"])
        options = list(range(len(options))) if first["type"] == "score" else options
        gold = {
            split: np.array([q.get("soft") or [q["label"] == o for o in options] for q in asked], float)
            for split, records in splits.items()
            for asked in [[record["questions"][name] for record in records]]
        }

        def probabilities(model, split, gold=gold):
            shares = np.full(gold[split].shape, 1e-9)
            shares[:, model.classes_] = model.predict_proba(vectors[split])
            return shares

        def nll(model, split="validation", gold=gold):
            return -(gold[split] * np.log(probabilities(model, split))).sum(1).mean()

        rows, labels = gold["train"].nonzero()
        models = [
            LogisticRegression(C=c, max_iter=300).fit(vectors["train"][rows], labels, gold["train"][rows, labels])
            for c in ((1, 10, 30) if "validation" in splits else (30,))
        ]
        model = min(models, key=nll) if "validation" in splits else models[0]
        answers = (gold["test"].argmax(1), probabilities(model, "test").argmax(1))
        results_by_type[first["type"]].append(nll(model, "test") if first["type"] == "score" else answers)
    result = {"score_nll": float(np.mean(results_by_type["score"]))} if results_by_type["score"] else {}
    if results_by_type["choice"]:
        result["accuracy"] = float(np.equal(*np.concatenate(results_by_type["choice"], 1)).mean())
    if results_by_type["noul"]:
        result["f1"] = f1_score(*np.concatenate(results_by_type["noul"], 1))
    return result


def setfit(backbone, splits, seed, folder):
    """SetFit tunes the encoder on the choice, or on all the nouls. Its head is a logistic regression, as above."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    asked = [list(record["questions"].values()) for record in splits["train"]]
    choices = [question["label"] for questions in asked for question in questions if question["type"] == "choice"]
    labels = choices or [[int(question["label"]) for question in questions] for questions in asked]
    model = SetFitModel.from_pretrained(backbone, multi_target_strategy=None if choices else "one-vs-rest")
    steps = SETFIT_PAIRS["validation" not in splits] // 16
    arguments = TrainingArguments(
        folder, batch_size=16, max_steps=steps, seed=seed, report_to="none", save_strategy="no"
    )
    texts = states(splits["train"])
    trainer = Trainer(model, arguments, train_dataset=Dataset.from_dict({"text": texts, "label": labels}))
    trainer.train_embeddings(texts, labels)
    return with_logistic_regression(model.encode, splits)


def ours(backbone, folder, **options):
    import processors

    run = processors.train(f"{folder}/data", backbone, f"{folder}/model", **options)
    beside = run.record["frozen"]
    return {**figures(run.evaluation.summary), **({"kept_frozen": beside["kept"]} if beside else {})}


def held_out(backbone, splits, folder):
    """Ten intents, fixed by their place, are in no training record and among no training options."""
    import processors

    intents = list(splits["train"][0]["questions"]["intent"]["criteria"])
    new = intents[3::8]

    def asking(records, wanted, offered):
        for record in records:
            if (question := record["questions"]["intent"])["label"] in wanted:
                yield {**record, "questions": {"intent": {**question, "criteria": offered}}}

    old = [intent for intent in intents if intent not in new]
    known = {split: list(asking(splits[split], old, old)) for split in ("train", "validation")}
    tests = {"new_among_all": (new, intents), "old_among_all": (old, intents), "new_among_new": (new, new)}
    accuracies = {}
    for stage, options in {"zero-shot": None, "frozen": OURS["frozen"], "default": {}}.items():
        model = backbone if options is None else processors.train(known, backbone, f"{folder}/m", **options).predictor
        for name, (wanted, offered) in tests.items():
            records = list(asking(splits["test"], wanted, offered))
            accuracies[f"{stage} {name}"] = processors.evaluate(model, records, reorder=0).accuracy
    return accuracies


def measure(method, backbone, splits, seed):
    import datasets

    import processors

    from .passes import PlainEncoder, timed

    with tempfile.TemporaryDirectory() as folder:
        datasets.config.HF_DATASETS_CACHE = Path(folder, "cache")
        Path(folder, "data").mkdir()
        for split, records in splits.items():
            Path(folder, "data", f"{split}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        methods = {
            "regression": lambda: with_logistic_regression(PlainEncoder(backbone), splits),
            "setfit": lambda: setfit(backbone, splits, seed, folder),
            "zero-shot": lambda: figures(processors.evaluate(backbone, f"{folder}/data", reorder=0).summary),
            "held-out": lambda: held_out(backbone, splits, folder),
        }
        return timed(methods[method]) if method in methods else timed(ours, backbone, folder, seed=seed, **OURS[method])


def main():
    parser = inputs.parser(__doc__, reference=None)
    parser.add_argument("--backbone", default=inputs.ENCODER)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    every = ["regression", "setfit", "zero-shot", "held-out", *OURS]
    parser.add_argument("--methods", nargs="+", choices=every, default=["regression", "setfit", "frozen", "default"])
    args = parser.parse_args()
    inputs.one_core()
    for name in ("processors.training.run", "sklearn.linear_model", *{"setfit"}.intersection(args.methods)):
        importlib.import_module(name)  # imports are not timed
    from .passes import PlainEncoder, timed

    for row in args.rows:
        splits = splits_of(args.data, row)
        one_pass = timed(PlainEncoder(args.backbone), states(splits["train"]))[1]
        for method, seed in itertools.product(args.methods, range(3)):
            if seed == 0 or (ROWS[row][1] and method in ("setfit", "default")):
                metrics, seconds = measure(method, args.backbone, splits, seed)
                inputs.report(row=row, method=method, seed=seed, **metrics, seconds=seconds, passes=seconds / one_pass)


if __name__ == "__main__":
    main()
