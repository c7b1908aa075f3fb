"""From texts with no labels to a model. docs/no-labels.md has the figures.

`choices` learns one choice from each set's texts alone. `path` times the page's commands on 2,000 Banking77 texts, and
then adds random labels. `pipeline` scores transformers' zero-shot pipeline on the same questions.
"""

import random
import re
import tempfile
import time
from collections import Counter
from pathlib import Path

import pandas as pd

from . import inputs

NLI = "MoritzLaurer/deberta-v3-base-zeroshot-v2.0"
POOLS = ("all", "2000", "skewed", "off-topic")
LEVELS = ["The customer only asks for information.", "The customer has a problem.", "The customer's money is at risk."]
# The labels of the noul and of the score follow from the intent's name, by these rules.
ABOUT_TRANSFER = "transfer|beneficiary|receiving money"
AT_RISK = "lost|stolen|compromised|not recognised|twice|wrong|extra charge|not showing|not updated|not received"
PROBLEM = "not |declined|failed|pending|reverted|blocked|unable|forgotten|swallowed|charged"


def texts_and_labels(data, name, split):
    if name == "clinc150":
        return [(row["text"], row["intent"].replace("_", " ")) for row in inputs.read(data, name, split)]
    return [(record["state"], record["questions"]["intent"]["label"]) for record in inputs.read(data, name, split)]


def skewed(rows, seed):
    """The class of rank r keeps a share 3 / r of its rows."""
    names = sorted({label for _, label in rows})
    ranks = {name: rank for rank, name in enumerate(random.Random(0).sample(names, len(names)), 1)}
    rng = random.Random(seed)
    return [row for row in rows if rng.random() < 3 / ranks[row[1]]]


def intent_sets(args):
    for name in ("banking77", "clinc150"):
        rows = texts_and_labels(args.data, name, "train")
        rows = random.Random(0).sample(rows, min(len(rows), 10_000))
        test = texts_and_labels(args.data, name, args.split)
        criteria = sorted({label for _, label in rows})
        for pool in args.pools:
            if pool == "skewed":
                yield name, pool, criteria, skewed(rows, 1), skewed(test, 2)
            elif pool == "off-topic":
                far = [
                    row["text"]
                    for split in ("test", "train")
                    for row in inputs.read(args.data, f"clinc150-{pool}", split)
                ]
                yield name, pool, criteria, rows[:4000] + [(text, None) for text in far[:1000]], test
            else:
                yield name, pool, criteria, rows[: None if pool == "all" else int(pool)], test


def mix_sets(args):
    """Each text is offered all of its task's options, and is scored after the model has read it with no label."""
    for name, task in (("goemotions", "goemotions/emotion"), ("casino", "casino/strategy")):
        records = [record for record in inputs.read(args.data, "mix", name) if record["source"] == task]
        asked = [next(iter(record["questions"].values())) for record in records]
        rows = [(record["state"], question["label"]) for record, question in zip(records, asked)]
        yield name, "all", {key: text for question in asked for key, text in question["criteria"].items()}, rows, rows


def accuracies(model, table, questions):
    from processors import Predictor

    predictor = Predictor.from_pretrained(model)
    responses = predictor([{"state": text, "questions": questions} for text in table["text"]])
    found = {}
    for name, question in questions.items():
        answers = [response["answers"][name] for response in responses]
        if question["type"] == "noul":
            given = [answer["noul"] > 0.5 for answer in answers]
        else:
            given = [max(answer["probabilities"], key=answer["probabilities"].get) for answer in answers]
            given = [LEVELS[int(level)] for level in given] if question["type"] == "score" else given
        found[name] = float((table[name] == given).mean())
    return found


def choices(args):
    import processors

    for name, pool, criteria, rows, test in (*mix_sets(args), *intent_sets(args)):
        asked = {"intent": {"type": "choice", "instructions": "Which is it?", "criteria": criteria}}
        table = pd.DataFrame(test, columns=["text", "intent"])
        with tempfile.TemporaryDirectory() as folder:
            texts = pd.DataFrame({"text": [text for text, _ in rows]})
            processors.train(texts, args.backbone, folder, questions={"state": "text", "questions": asked})
            before, after = (accuracies(model, table, asked)["intent"] for model in (args.backbone, folder))
        inputs.report(data=name, pool=pool, texts=len(rows), untrained=before, trained=after)


def banking(args):
    """The questions, 2,000 training texts of 40 random intents, and the test texts of those, with their labels."""
    train, test = (texts_and_labels(args.data, "banking77", split) for split in ("train", args.split))
    intents = random.Random(0).sample(sorted({label for _, label in train}), 40)
    questions = {
        "intent": {"type": "choice", "instructions": "What does the customer want?", "criteria": intents},
        "transfer": {"type": "noul", "instructions": "The message is about a transfer."},
        "urgency": {"type": "score", "instructions": "How urgent is it?", "criteria": LEVELS},
    }

    def table(rows):
        rows = pd.DataFrame([row for row in rows if row[1] in intents], columns=["text", "intent"])
        levels = [2 if re.search(AT_RISK, name) else int(bool(re.search(PROBLEM, name))) for name in rows["intent"]]
        rows["transfer"] = rows["intent"].str.contains(ABOUT_TRANSFER)
        return rows.assign(urgency=[LEVELS[level] for level in levels]).sample(frac=1, random_state=0)

    return questions, table(train)[:2000], table(test)


def path(args):
    import processors

    from .passes import cached_vectors

    questions, train, test = banking(args)
    with tempfile.TemporaryDirectory() as scratch:
        texts, taught, model, labels = (Path(scratch, name) for name in ("t.csv", "t.jsonl", "model", "labels.csv"))
        train[["text"]].to_csv(texts, index=False)
        settings = {"state": "text", "questions": questions}
        times = [time.process_time()]
        processors.label(NLI, texts, taught, only=["transfer"], questions=settings)
        times.append(time.process_time())
        processors.train(taught, args.backbone, model)
        times.append(time.process_time())
        processors.export(model, Path(scratch, "exported"))
        times.append(time.process_time())
        steps = {step: end - start for step, start, end in zip(("label", "train", "export"), times, times[1:])}
        inputs.report(**steps, cpu_seconds_since_start=times[-1])
        inputs.report(
            model="commonest", **{name: float((test[name] == train[name].mode()[0]).mean()) for name in questions}
        )
        with cached_vectors():
            inputs.report(model="untrained", test=len(test), **accuracies(args.backbone, test, questions))
            inputs.report(model="no labels", **accuracies(model, test, questions))
            inputs.report(model="no labels", test=args.texts, **accuracies(model, test[: args.texts], questions))
            for count in (50, 200):
                for data, reading in ((taught, {}), (texts, {"questions": settings})):
                    total = Counter()
                    for seed in range(3):
                        filled = train.sample(count, random_state=seed).melt("text", None, "question", "label")
                        filled.to_csv(labels, index=False)
                        folder = Path(scratch, f"{count}-{data.name}-{seed}")
                        processors.train(data, args.backbone, folder, labels=labels, freeze_backbone=True, **reading)
                        total.update(accuracies(folder, test, questions))
                    inputs.report(labels=count, teacher=data is taught, **{name: total[name] / 3 for name in questions})


def pipeline(args):
    import transformers

    questions, _, test = banking(args)
    ask = transformers.pipeline("zero-shot-classification", NLI, dtype="bfloat16", batch_size=40)
    for name, question in questions.items():
        rows = test[: args.texts]
        start = time.process_time()
        if question["type"] == "noul":
            found = ask(list(rows["text"]), [question["instructions"]], hypothesis_template="{}")
            given = [answer["scores"][0] > 0.5 for answer in found]
        else:
            wording = {"hypothesis_template": "{}"} if question["type"] == "score" else {}
            given = [answer["labels"][0] for answer in ask(list(rows["text"]), question["criteria"], **wording)]
        seconds = (time.process_time() - start) / len(rows)
        inputs.report(
            question=name, texts=len(rows), accuracy=float((rows[name] == given).mean()), seconds_a_text=seconds
        )


def main():
    parts = {part.__name__: part for part in (choices, path, pipeline)}
    parser = inputs.parser(__doc__, reference=None)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--backbone", default=inputs.ENCODER)
    parser.add_argument("--pools", nargs="+", choices=POOLS, default=POOLS)
    parser.add_argument("--split", default="test")
    parser.add_argument("--texts", type=int, default=100, help="the test texts that the pipeline answers")
    args = parser.parse_args()
    inputs.one_core()
    parts[args.part](args)


if __name__ == "__main__":
    main()
