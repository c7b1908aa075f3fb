"""The data and the reference program that the benchmarks share."""

import argparse
import csv
import gzip
import importlib.util
import itertools
import json
import os
import random
from pathlib import Path

SETS = ("nlupp-banking", "banking77", "emobank", "jevbench")
TOKENIZER, ENCODER = "HuggingFaceTB/SmolLM2-135M", "sentence-transformers/all-MiniLM-L6-v2"
# CLINC150's intents about money have one of these in their names.
_MONEY = "bank card credit bill transfer balance pay pin account transact spend interest fraud apr exchange limit fee"
_MONEY += " check deposit 401 income tax routing"


def one_core():
    """Call before importing torch or tokenizers."""
    os.environ.update(OMP_NUM_THREADS="1", RAYON_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    os.environ.update(HF_UPDATE_DOWNLOAD_COUNTS="0", HF_DATASETS_DISABLE_PROGRESS_BARS="1")


def parser(about, reference="jev_encode.py"):
    arguments = argparse.ArgumentParser(description=about)
    arguments.add_argument("--data", type=Path, required=True, help="a folder that holds the data sets, by name")
    if reference:
        arguments.add_argument("--reference", type=Path, required=True, help=f"the path of {reference}")
    return arguments


def load_program(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def read(data, name, split):
    if (table := data / name / f"{split}.csv.gz").exists():
        with gzip.open(table, "rt", encoding="utf-8") as file:
            return list(csv.DictReader(file))
    with gzip.open(data / name / f"{split}.jsonl.gz") as file:
        return [json.loads(line) for line in file]


def other_topics(data, split):
    rows = read(data, "clinc150", split)
    return [row["text"] for row in rows if not any(word in row["intent"] for word in _MONEY.split())]


def read_set(data, name):
    """A set's training records, shuffled. The baselines need labels, so unlabelled questions get their first option."""
    records = read(data, name, "cases" if name == "jevbench" else "train")
    for record in records:
        for question in record["questions"].values():
            first = next(iter(question["criteria"])) if question["type"] == "choice" else 0
            question.setdefault("label", False if question["type"] == "noul" else first)
    random.Random(0).shuffle(records)
    return records


def write_distinct(records, count, path):
    """`count` records, cycling through `records`, with a number in every state and id so that no two are equal."""
    with open(path, "w") as file:
        for number, record in zip(range(count), itertools.cycle(records)):
            state = record["state"]
            state = (
                f"{state} #{number}"
                if isinstance(state, str)
                else {**state, "n": number}
                if isinstance(state, dict)
                else [*state, number]
            )
            file.write(json.dumps({**record, "id": number, "state": state}) + "\n")
    return str(path)


def report(**figures):
    print(
        json.dumps(
            {name: float(f"{value:.4g}") if isinstance(value, float) else value for name, value in figures.items()}
        ),
        flush=True,
    )


def training_sets(data):
    """The mix has equal numbers of records from the four sets, and so has each shuffled run of 64."""
    sets = {name: read_set(data, name)[:1760] for name in SETS}
    mix = [record for four in zip(*sets.values()) for record in four]
    rng = random.Random(0)
    mix = [record for start in range(0, len(mix), 64) for record in rng.sample(mix[start : start + 64], 64)]
    return {"mix": mix, "nlupp-banking": sets["nlupp-banking"], "jevbench": sets["jevbench"]}
