"""Long states with MiniLM: ContractNLI, and a Banking77 text among three MCTest stories.

With `--fold`, a quarter of ContractNLI's training contracts stands in for its test split.
"""

import random
import tempfile
import time

import numpy as np

from . import inputs
from .language import SMALL

OURS = {
    "cut": {"option_layout": "bi-encoder", "freeze_backbone": True},
    "frozen": {"freeze_backbone": True},
    "defaults": {},
}


def with_interval(hits):
    """The mean over all questions, and its 95% interval from resampling whole contracts."""
    totals, counts = np.array([(sum(values), len(values)) for values in hits], float).T
    draws = np.random.default_rng(0).integers(len(hits), size=(2000, len(hits)))
    means = totals[draws].sum(1) / counts[draws].sum(1)
    return [round(float(figure), 3) for figure in (totals.sum() / counts.sum(), *np.quantile(means, [0.025, 0.975]))]


def baseline(method, train, test):
    """A logistic regression for each question, with C chosen by cross-validation on `train`."""
    from sklearn.dummy import DummyClassifier
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import KFold, cross_val_score

    from processors.methods.passages.layout import fields, sentences

    from .passes import PlainEncoder

    texts = [record["state"] for record in train + test]
    if method == "mean":
        encoder = PlainEncoder(inputs.ENCODER)
        vectors = np.stack(
            [encoder([sentence.text for sentence in sentences(*fields(text))]).mean(0) for text in texts]
        )
    else:
        vectors = (
            TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True).fit(texts[: len(train)]).transform(texts)
        )
    labels = np.array([[question["label"] for question in record["questions"].values()] for record in train + test]).T
    seen, asked = vectors[: len(train)], vectors[len(train) :]

    def model(question_labels, c):
        is_learnable = (
            method != "frequencies" and np.sort(np.unique(question_labels, return_counts=True)[1])[:-1].sum() > 4
        )
        return LogisticRegression(C=c, max_iter=500) if is_learnable else DummyClassifier()

    def score(c):
        return sum(
            cross_val_score(model(question_labels, c), seen, question_labels, cv=KFold(4)).mean()
            for question_labels in labels[:, : len(train)]
        )

    c = max((10, 100, 1000), key=score)
    hits = [
        model(question_labels[: len(train)], c).fit(seen, question_labels[: len(train)]).predict(asked)
        == question_labels[len(train) :]
        for question_labels in labels
    ]
    return {"accuracy": with_interval(np.transpose(hits))}


def hits_of(records, responses):
    return [
        [response["answers"][name]["choice"] == question["label"] for name, question in record["questions"].items()]
        for record, response in zip(records, responses)
    ]


def removals(predict, records, responses, names):
    """How often an answer changes without its top passage, and without a random one."""
    from processors.methods.passages.layout import fields, sentences

    rng, changed = random.Random(0), []
    for record, response in zip(records, responses):
        text, asked = record["state"], []
        for name in (question_names := names(record)):
            top, other = response["answers"][name]["evidence"][0], rng.choice(sentences(*fields(text)))
            for start, end in ((top["start"], top["end"]), (other.start, other.end)):
                asked.append({"state": text[:start] + text[end:], "questions": {name: record["questions"][name]}})
        given = [next(iter(reply["answers"].values()))["choice"] for reply in predict(asked)]
        changed += [answer != response["answers"][question_names[at // 2]]["choice"] for at, answer in enumerate(given)]
    return {
        "changed_without_top": float(np.mean(changed[::2])),
        "changed_without_random": float(np.mean(changed[1::2])),
    }


def ours(train, test, **settings):
    import processors

    start = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        predict = processors.train({"train": train}, inputs.ENCODER, folder, **settings).predictor
    minutes = (time.process_time() - start) / 60
    responses = predict(test, explain=predict.scorer.can_explain)
    figures = {"accuracy": with_interval(hits_of(test, responses)), "cpu_minutes": minutes}
    figures["nll"] = float(np.mean([
        -np.log(response["answers"][name]["probabilities"][question["label"]])
        for record, response in zip(test, responses)
        for name, question in record["questions"].items()
    ]))  # fmt: skip
    if predict.scorer.can_explain:
        overlaps = [
            [
                any(top["start"] < end and start < top["end"] for start, end in spans)
                for name, spans in record["evidence"].items()
                for top in response["answers"][name]["evidence"][:1]
            ]
            for record, response in zip(test, responses)
        ]
        figures |= {
            "evidence": with_interval(overlaps),
            **removals(predict, test, responses, lambda answered: list(answered["evidence"])),
        }
    return figures


def untrained(backbone, test, **settings):
    import processors

    predict, start = processors.Predictor.from_pretrained(backbone, **settings), time.process_time()
    responses = predict(test)
    return {
        "accuracy": with_interval(hits_of(test, responses)),
        "cut": sum("cut" in reply for reply in responses),
        "cpu_seconds": time.process_time() - start,
    }


def needles(data, split, intents, count, rng):
    """The text goes between two sentences, anywhere. Training and test records have stories of their own."""
    from processors.methods.passages.layout import fields, sentences

    stories, records = [record["state"] for record in inputs.read(data, "mctest", split)], []
    texts = [
        (example["state"], example["questions"]["intent"]["label"]) for example in inputs.read(data, "banking77", split)
    ]
    for intent in intents:
        for text in rng.sample([text for text, label in texts if label == intent], count):
            hay = "\n\n".join(rng.sample(stories, 3))
            at = rng.choice(sentences(*fields(hay))).start
            question = {"type": "choice", "instructions": "Which team?", "criteria": intents, "label": intent}
            records.append({"state": f"{hay[:at]}{text} {hay[at:]}", "questions": {"team": question}})
    return records


def needle(data, seed):
    import processors

    rng = random.Random(seed)
    intents = rng.sample(list(inputs.read(data, "banking77", "validation")[0]["questions"]["intent"]["criteria"]), 10)
    train, test = needles(data, "train", intents, 25, rng), needles(data, "test", intents, 20, rng)
    with tempfile.TemporaryDirectory() as folder:
        predict = processors.train({"train": train}, inputs.ENCODER, folder, freeze_backbone=True).predictor
    responses = predict(test, explain=True)
    figures = {
        "accuracy": float(np.mean(hits_of(test, responses))),
        "no_labels": untrained(inputs.ENCODER, test)["accuracy"][0],
    }
    return figures | removals(predict, test[::5], responses[::5], lambda _: ["team"])


def main():
    every = ["frequencies", "tf-idf", "mean", "no-labels", *OURS, "likelihood", "needle"]
    parser = inputs.parser(__doc__, reference=None)
    parser.add_argument("--methods", nargs="+", choices=every, default=every)
    parser.add_argument("--fold", type=int, choices=range(4))
    args = parser.parse_args()
    inputs.one_core()
    train, test = (inputs.read(args.data, "contract-nli", split) for split in ("train", "test"))
    if args.fold is not None:
        train, test = [contract for at, contract in enumerate(train) if at % 4 != args.fold], train[args.fold :: 4]
    for method in args.methods:
        if method == "needle":
            from .passes import cached_vectors

            with cached_vectors():
                for seed in range(5):
                    inputs.report(method=method, seed=seed, **needle(args.data, seed))
        elif method == "likelihood":
            settings = {"option_layout": method, "max_state": 7000, "max_len": 8192, "debias": False}
            inputs.report(method=method, **untrained(SMALL, test[:20], **settings))
        elif method == "no-labels":
            inputs.report(method=method, **untrained(inputs.ENCODER, test))
        else:
            figures = ours(train, test, **OURS[method]) if method in OURS else baseline(method, train, test)
            inputs.report(method=method, **figures)


if __name__ == "__main__":
    main()
