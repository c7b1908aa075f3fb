"""Measures the way from texts with no labels to a model.

`path` times `label`, `train` and `export` on 2,000 Banking77 texts, and then adds random labels. `pipeline` scores
transformers' zero-shot pipeline on the same questions. `choices` learns one choice from each set's texts alone.
"""

import random
import re

import pandas as pd
import transformers

import processors

from . import harness

POOLS = ("all", "2000", "off-topic", "skewed")
LABELLED = (50, 200)
FEW_TEXTS = 100  # the pipeline is slow, so it answers only these
LEVELS = ["The customer only asks for information.", "The customer has a problem.", "The customer's money is at risk."]
# The labels of the noul and of the score follow from the intent's name, by these model-written rules.
ABOUT_TRANSFER = "transfer|beneficiary|receiving money"
AT_RISK = "lost|stolen|compromised|not recognised|twice|wrong|extra charge|not showing|not updated|not received"
PROBLEM = "not |declined|failed|pending|reverted|blocked|unable|forgotten|swallowed|charged"


def texts_and_labels(data, name, split):
    table = harness.read_table(data, name, split)
    return list(zip(table.text, table.intent.str.replace("_", " ") if name == "clinc150" else table.intent))


def accuracies(model, table, questions):
    predict = processors.Predictor.from_pretrained(model)
    responses = predict([{"state": text, "questions": questions} for text in table.text])

    def label_of(answer, kind):
        if kind == "noul":
            return answer["noul"] > 0.5
        top = max(answer["probabilities"], key=answer["probabilities"].get)
        return LEVELS[int(top)] if kind == "score" else top

    return {
        name: (table[name] == [label_of(response["answers"][name], question["type"]) for response in responses]).mean()
        for name, question in questions.items()
    }


def three_questions(args):
    """Return the questions, 2,000 training texts of 40 random intents, and those intents' test texts, with labels."""
    train = texts_and_labels(args.data, "banking77", "train")
    every = sorted({label for _, label in train})
    intents = random.Random(0).sample(every, min(40, len(every)))
    questions = {
        "intent": {"type": "choice", "instructions": "What does the customer want?", "criteria": intents},
        "transfer": {"type": "noul", "instructions": "The message is about a transfer."},
        "urgency": {"type": "score", "instructions": "How urgent is it?", "criteria": LEVELS},
    }

    def labelled(rows):
        table = pd.DataFrame([row for row in rows if row[1] in intents], columns=["text", "intent"])
        levels = [2 if re.search(AT_RISK, name) else int(bool(re.search(PROBLEM, name))) for name in table.intent]
        table["transfer"] = table.intent.str.contains(ABOUT_TRANSFER)
        table["urgency"] = [LEVELS[level] for level in levels]
        return table.sample(frac=1, random_state=0)

    return questions, labelled(train)[:2000], labelled(texts_and_labels(args.data, "banking77", args.split))


def path(args):
    questions, train, test = three_questions(args)
    reading = {"questions": {"state": "text", "questions": questions}}
    with harness.scratch() as folder:
        texts = folder / "texts.csv"
        taught = folder / "taught.jsonl"
        student = folder / "student"
        train[["text"]].to_csv(texts, index=False)
        seconds = {
            "label": harness.seconds(processors.label, args.nli, texts, taught, only=["transfer"], **reading),
            "train": harness.seconds(processors.train, taught, args.backbone, student),
        }
        if harness.has_peer("onnxruntime"):
            seconds["export"] = harness.seconds(processors.export, student, folder / "exported")
        yield {"seconds": seconds}

        def with_labels(data, count, seed):
            labels = folder / "labels.csv"
            train.sample(count, random_state=seed).melt("text", None, "question", "label").to_csv(labels, index=False)
            model = folder / f"{data.stem}-{count}-{seed}"
            options = reading if data is texts else {}
            processors.train(data, args.backbone, model, labels=labels, freeze_backbone=True, **options)
            return accuracies(model, test, questions)

        yield {"model": "commonest", **{name: (test[name] == train[name].mode()[0]).mean() for name in questions}}
        with harness.cached_vectors():
            yield {"model": "untrained", **accuracies(args.backbone, test, questions)}
            yield {"model": "no labels", **accuracies(student, test, questions)}
            yield {"model": "no labels, on the pipeline's texts", **accuracies(student, test[:FEW_TEXTS], questions)}
            for count in LABELLED:
                for data in (taught, texts):
                    draws = pd.DataFrame(with_labels(data, count, seed) for seed in range(args.draws))
                    yield {"model": f"{count} labelled", "teacher": data is taught, **draws.mean()}


def pipeline(args):
    questions, _, test = three_questions(args)
    test = test[:FEW_TEXTS]
    ask = transformers.pipeline("zero-shot-classification", args.nli, dtype="bfloat16", batch_size=40)
    figures = {}
    for name, question in questions.items():
        wording = {} if question["type"] == "choice" else {"hypothesis_template": "{}"}
        answers = ask(list(test.text), question.get("criteria", [question["instructions"]]), **wording)
        given = [answer["scores"][0] > 0.5 if question["type"] == "noul" else answer["labels"][0] for answer in answers]
        figures[name] = (test[name] == given).mean()
    yield {"model": "pipeline", **figures}


def skewed(rows, seed):
    """Return the rows with Zipf's frequencies, where the class of rank r keeps a share 3 / r of its rows."""
    names = sorted({label for _, label in rows})
    ranks = {name: rank for rank, name in enumerate(random.Random(0).sample(names, len(names)), 1)}
    rng = random.Random(seed)
    return [row for row in rows if rng.random() < 3 / ranks[row[1]]]


def draw_pool(data, pool, rows, test):
    """Return the rows to learn from, and those to score on."""
    if pool == "skewed":
        return skewed(rows, 1), skewed(test, 2)
    if pool == "off-topic":
        far = [row["text"] for split in ("test", "train") for row in harness.read(data, "clinc150-off-topic", split)]
        return rows[:4000] + [(text, None) for text in far[:1000]], test
    return rows[: None if pool == "all" else int(pool)], test


def choices(args):
    for name in ("banking77", "clinc150"):
        every = texts_and_labels(args.data, name, "train")
        every = random.Random(0).sample(every, min(len(every), 10_000))
        criteria = sorted({label for _, label in every})
        questions = {"intent": {"type": "choice", "instructions": "Which is it?", "criteria": criteria}}
        for pool in args.pools:
            rows, test = draw_pool(args.data, pool, every, texts_and_labels(args.data, name, args.split))
            texts = pd.DataFrame({"text": [text for text, _ in rows]})
            test = pd.DataFrame(test, columns=["text", "intent"])
            with harness.scratch() as folder:
                model = folder / "model"
                processors.train(texts, args.backbone, model, questions={"state": "text", "questions": questions})
                before = accuracies(args.backbone, test, questions)["intent"]
                after = accuracies(model, test, questions)["intent"]
            yield {"data": name, "pool": pool, "texts": len(rows), "untrained": before, "trained": after}


def main(argv=None):
    benchmark = harness.Benchmark(__doc__, path, pipeline, choices, backbone=harness.ENCODER)
    benchmark.add_argument("--nli", default=harness.NLI, help="the teacher (default: %(default)s)")
    benchmark.add_argument("--split", default="test", help="the split to score on; tune on `validation`")
    benchmark.add_argument("--draws", type=int, default=3, help="of the labelled texts")
    benchmark.add_subset("--pools", POOLS)
    return benchmark.run(argv)


if __name__ == "__main__":
    main()
