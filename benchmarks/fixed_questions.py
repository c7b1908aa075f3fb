"""Scores fixed questions: ours beside label frequencies, frozen embeddings with logistic regression, and SetFit.

`methods` times each from the records to the scored test split, with a cold cache. The unit is the pass, which is one
plain fp32 forward pass over the training texts. `new-options` offers ten intents that were never trained.
"""

import importlib
import json

import numpy as np
from datasets import Dataset
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score

import processors
import processors.training.run  # so that no method's time includes this import

from . import harness

# Each row has a data set, and the number of records that it takes of each intent.
ROWS = {
    "banking77-5": ("banking77", 5),
    "banking77-10": ("banking77", 10),
    "banking77": ("banking77", None),
    "nlupp-banking": ("nlupp-banking", None),
    "emobank": ("emobank", None),
}
OURS = {"frozen": {"freeze_backbone": True}, "defaults": {}, "isolated": {"option_layout": "isolated"}}
METHODS = ("frequencies", "untrained", "regression", "setfit", "frozen", "defaults")
SETFIT_PAIRS = 8000
SETFIT_PAIRS_FROM_FEW = 3200


def splits_of(data, row):
    """Return a row's splits. A few-shot row has the first records of each intent, and no validation split."""
    name, shots = ROWS[row]
    splits = {split: harness.read(data, name, split) for split in harness.SPLITS}
    return {"train": harness.first_of_each_intent(splits["train"], shots), "test": splits["test"]} if shots else splits


def targets_of(records, name):
    """Return each record's shares of one question's options. They are the raters' votes where it has those."""
    questions = [record["questions"][name] for record in records]
    kind = questions[0]["type"]
    options = [False, True] if kind == "noul" else list(questions[0]["criteria"])
    options = range(len(options)) if kind == "score" else options
    shares = [question.get("soft") or [question["label"] == option for option in options] for question in questions]
    return np.array(shares, float)


def nll(targets, probabilities):
    return -(targets * np.log(probabilities)).sum(1).mean()


def score_baseline(splits, predict):
    """Score `predict`, which takes one question's targets by split, and returns probabilities for the test split."""
    answers = {"choice": [], "noul": []}
    losses = []
    for name, question in splits["train"][0]["questions"].items():
        targets = {split: targets_of(records, name) for split, records in splits.items()}
        probabilities = predict(targets)
        if question["type"] == "score":
            losses.append(nll(targets["test"], probabilities))
        else:
            answers[question["type"]].append((targets["test"].argmax(1), probabilities.argmax(1)))
    figures = {"score_nll": np.mean(losses)} if losses else {}
    if answers["choice"]:
        figures["accuracy"] = np.equal(*np.concatenate(answers["choice"], 1)).mean()
    if answers["noul"]:
        figures["f1"] = f1_score(*np.concatenate(answers["noul"], 1))
    return figures


def frequencies(targets):
    return np.broadcast_to(targets["train"].mean(0) + 1e-9, targets["test"].shape)


def regression(embed, splits):
    """Fit a regression for each question, with C chosen on the validation split if there is one. Votes are weights."""
    vectors = {split: np.asarray(embed(harness.states(records))) for split, records in splits.items()}

    def predict(targets):
        rows, labels = targets["train"].nonzero()

        def fit(c):
            weights = targets["train"][rows, labels]
            return LogisticRegression(C=c, max_iter=300).fit(vectors["train"][rows], labels, weights)

        def probabilities(model, split):
            shares = np.full(targets[split].shape, 1e-9)
            shares[:, model.classes_] = model.predict_proba(vectors[split])
            return shares

        def validation_nll(model):
            return nll(targets["validation"], probabilities(model, "validation"))

        best = min(map(fit, (1, 10, 30)), key=validation_nll) if "validation" in splits else fit(30)
        return probabilities(best, "test")

    return score_baseline(splits, predict)


def setfit(backbone, splits, seed, folder):
    """Let SetFit tune the encoder on the choice, or on all the nouls. Its head is the same logistic regression."""
    from setfit import SetFitModel, Trainer, TrainingArguments

    asked = [list(record["questions"].values()) for record in splits["train"]]
    choices = [question["label"] for questions in asked for question in questions if question["type"] == "choice"]
    labels = choices or [[int(question["label"]) for question in questions] for questions in asked]
    model = SetFitModel.from_pretrained(backbone, multi_target_strategy=None if choices else "one-vs-rest")
    pairs = SETFIT_PAIRS if "validation" in splits else SETFIT_PAIRS_FROM_FEW
    arguments = TrainingArguments(
        str(folder), batch_size=16, max_steps=pairs // 16, seed=seed, report_to="none", save_strategy="no"
    )
    texts = harness.states(splits["train"])
    trainer = Trainer(model, arguments, train_dataset=Dataset.from_dict({"text": texts, "label": labels}))
    trainer.train_embeddings(texts, labels)
    return regression(model.encode, splits)


def figures_of(evaluation):
    by_type = evaluation.summary["by"]["type"]
    wanted = {"accuracy": ("choice", "accuracy"), "f1": ("noul", "f1"), "score_nll": ("score", "nll")}
    figures = {name: by_type[kind][metric] for name, (kind, metric) in wanted.items() if kind in by_type}
    return {**figures, "ece": evaluation.summary["ece"]}


def run_method(method, backbone, splits, seed, folder):
    if method == "frequencies":
        return score_baseline(splits, frequencies)
    if method == "untrained":
        return figures_of(processors.evaluate(backbone, folder / "data", reorder=0))
    if method == "regression":
        return regression(harness.PlainEncoder(backbone), splits)
    if method == "setfit":
        return setfit(backbone, splits, seed, folder)
    return figures_of(
        processors.train(folder / "data", backbone, folder / "model", seed=seed, **OURS[method]).evaluation
    )


def measure(method, backbone, splits, seed):
    with harness.scratch() as folder:
        (folder / "data").mkdir()
        for split, records in splits.items():
            (folder / "data" / f"{split}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        return harness.timed(run_method, method, backbone, splits, seed, folder)


def methods(args):
    chosen = [method for method in args.methods if method != "setfit" or harness.has_peer("setfit")]
    if "setfit" in chosen:
        importlib.import_module("setfit")  # so that its time does not include its import
    for row in args.rows:
        splits = splits_of(args.data, row)
        one_pass = harness.seconds(harness.PlainEncoder(args.backbone), harness.states(splits["train"]))
        for method in chosen:
            varies_by_seed = "validation" not in splits and method in ("setfit", "defaults")
            for seed in range(3 if varies_by_seed else 1):
                figures, seconds = measure(method, args.backbone, splits, seed)
                cost = {"minutes": seconds / 60, "passes": seconds / one_pass}
                yield {"row": row, "method": method, "seed": seed, **figures, **cost}


def asking(records, wanted, offered):
    """Return the records of the `wanted` intents, with the `offered` ones as their options."""
    return [
        {**record, "questions": {"intent": {**record["questions"]["intent"], "criteria": offered}}}
        for record in records
        if harness.intent_of(record) in wanted
    ]


def new_options(args):
    splits = splits_of(args.data, "banking77")
    intents = list(splits["train"][0]["questions"]["intent"]["criteria"])
    new = intents[3::8]
    old = [intent for intent in intents if intent not in new]
    known = {split: asking(splits[split], old, old) for split in ("train", "validation")}
    test = asking(splits["test"], new, intents)
    for method in ("untrained", "frozen", "defaults"):
        if method in args.methods:
            with harness.scratch() as folder:
                model = args.backbone
                if method in OURS:
                    model = processors.train(known, args.backbone, folder / "model", **OURS[method]).predictor
                accuracy = processors.evaluate(model, test, reorder=0).accuracy
            yield {"method": method, "new_intents": len(new), "accuracy": accuracy}


def main(argv=None):
    benchmark = harness.Benchmark(__doc__, methods, new_options, backbone=harness.ENCODER)
    benchmark.add_subset("--rows", ROWS)
    benchmark.add_subset("--methods", [*METHODS, "isolated"], METHODS)
    return benchmark.run(argv)


if __name__ == "__main__":
    main()
