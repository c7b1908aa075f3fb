"""Measures the passages layout on ContractNLI.

`accuracy` sets it beside simpler methods. Its intervals resample whole contracts. With `--fold`, a quarter of the
training contracts stands in for the test split. `cost` joins the contracts into one state, and needs Linux.
"""

import random

import numpy as np
from sklearn.dummy import DummyClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, cross_val_score

import jev_dataset
import processors
from processors.methods.passages.layout import fields, sentences

from . import harness

OURS = {
    "cut": {"option_layout": "bi-encoder", "freeze_backbone": True},
    "frozen": {"freeze_backbone": True},
    "defaults": {},
}
METHODS = ("frequencies", "tf-idf", "untrained", *OURS)


def with_interval(hits):
    """Return the mean over all questions, and then the bounds of its 95% interval. `hits` has a list a contract."""
    totals, counts = np.array([(sum(values), len(values)) for values in hits], float).T
    draws = np.random.default_rng(0).integers(len(hits), size=(2000, len(hits)))
    means = totals[draws].sum(1) / counts[draws].sum(1)
    return [totals.sum() / counts.sum(), *np.quantile(means, [0.025, 0.975])]


def labels_of(records):
    return np.array([[question["label"] for question in record["questions"].values()] for record in records]).T


def baseline(method, train, test):
    """Fit a classifier for each question, with C chosen by cross-validation on `train`."""
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
    seen = vectorizer.fit_transform(harness.states(train))
    asked = vectorizer.transform(harness.states(test))

    def classifier(labels, c):
        outside_the_commonest = len(labels) - np.unique(labels, return_counts=True)[1].max()
        is_learnable = method == "tf-idf" and outside_the_commonest > 4
        return LogisticRegression(C=c, max_iter=500) if is_learnable else DummyClassifier()

    def score(c):
        return sum(cross_val_score(classifier(each, c), seen, each, cv=KFold(4)).mean() for each in labels_of(train))

    best = max((10, 100, 1000), key=score)
    given = [classifier(labels, best).fit(seen, labels).predict(asked) for labels in labels_of(train)]
    return {"accuracy": with_interval((labels_of(test) == given).T)}


def accuracy_of(records, responses):
    hits = [
        [response["answers"][name]["choice"] == question["label"] for name, question in record["questions"].items()]
        for record, response in zip(records, responses)
    ]
    return with_interval(hits)


def evidence_figures(predict, records, responses):
    """Say how often the top passage overlaps the marked evidence, and how often removing it changes the answer."""
    rng = random.Random(0)
    overlaps = []
    changed = []
    for record, response in zip(records, responses):
        text = record["state"]
        requests = []
        overlaps.append([])
        for name, marked in record["evidence"].items():
            top = response["answers"][name]["evidence"][0]
            overlaps[-1].append(any(top["start"] < end and start < top["end"] for start, end in marked))
            other = rng.choice(sentences(*fields(text)))
            for start, end in ((top["start"], top["end"]), (other.start, other.end)):
                requests.append({"state": text[:start] + text[end:], "questions": {name: record["questions"][name]}})
        changed += [
            answer["choice"] != response["answers"][name]["choice"]
            for reply in predict(requests)
            for name, answer in reply["answers"].items()
        ]
    return {
        "evidence": with_interval(overlaps),
        "changed_without_top": np.mean(changed[::2]),
        "changed_without_random": np.mean(changed[1::2]),
    }


def trained(backbone, train, test, settings):
    with harness.scratch() as folder:
        run, seconds = harness.timed(processors.train, {"train": train}, backbone, folder / "model", **settings)
        predict = run.predictor
    responses = predict(test, explain=predict.scorer.can_explain)
    figures = {"accuracy": accuracy_of(test, responses), "minutes": seconds / 60}
    return figures | (evidence_figures(predict, test, responses) if predict.scorer.can_explain else {})


def accuracy(args):
    train = harness.read(args.data, "contract-nli", "train")
    test = harness.read(args.data, "contract-nli", "test")
    if args.fold is not None:
        test = train[args.fold :: 4]
        train = [contract for at, contract in enumerate(train) if at % 4 != args.fold]
    for method in args.methods:
        if method in OURS:
            figures = trained(args.backbone, train, test, OURS[method])
        elif method == "untrained":
            figures = {"accuracy": accuracy_of(test, processors.Predictor.from_pretrained(args.backbone)(test))}
        else:
            figures = baseline(method, train, test)
        yield {"method": method, **figures}


def seconds_on_one_state(work, tokens, args):
    records = harness.read(args.data, "contract-nli", "train")
    predict = processors.Predictor.from_pretrained(args.backbone)
    text = "\n".join(harness.states(records))
    offsets = predict.processor.tokenizer(text, return_offsets_mapping=True, verbose=False)["offset_mapping"]
    record = {"state": text[: offsets[tokens][1]], "questions": records[0]["questions"]}
    predict({**record, "state": "Hello"})
    if work == "prediction":
        return harness.seconds(predict, record)
    encoded = predict.processor.encode_dataset(jev_dataset.load([record], split="train"))
    batch = processors.JevCollator(predict.processor)(list(encoded))
    return harness.seconds(lambda: predict.model.train()(**batch).loss.backward())


def cost(args):
    for tokens in args.tokens:
        for work in ("prediction", "training step"):
            seconds, peak = harness.in_new_process(seconds_on_one_state, work, tokens, args)
            yield {"tokens": tokens, "work": work, "seconds": seconds, "peak_mib": peak}


def main(argv=None):
    benchmark = harness.Benchmark(__doc__, accuracy, cost, backbone=harness.ENCODER)
    benchmark.add_subset("--methods", METHODS)
    benchmark.add_argument("--fold", type=int, choices=range(4))
    benchmark.add_argument("--tokens", type=int, nargs="+", default=[20_000, 200_000], help="of the state in `cost`")
    return benchmark.run(argv)


if __name__ == "__main__":
    main()
