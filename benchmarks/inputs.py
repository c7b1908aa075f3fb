"""The data and the reference program that the benchmarks share."""

import argparse
import gzip
import importlib.util
import itertools
import json
import os
import random
from pathlib import Path

SETS = ("nlupp-banking", "banking77", "emobank", "jevbench")
TOKENIZER = "HuggingFaceTB/SmolLM2-135M"


def one_core():
    """Call before importing torch or tokenizers."""
    os.environ.update(OMP_NUM_THREADS="1", RAYON_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    os.environ.update(HF_UPDATE_DOWNLOAD_COUNTS="0", HF_DATASETS_DISABLE_PROGRESS_BARS="1")


def parser(about, reference="jev_encode.py"):
    found = argparse.ArgumentParser(description=about)
    found.add_argument("--data", type=Path, required=True, help=f"a folder that holds {', '.join(SETS)}")
    if reference:
        found.add_argument("--reference", type=Path, required=True, help=f"the path of {reference}")
    return found


def load_program(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def read_set(data, name):
    """A set's training records, shuffled. The baselines need labels, so unlabelled questions get their first option."""
    with gzip.open(data / name / ("cases.jsonl.gz" if name == "jevbench" else "train.jsonl.gz")) as file:
        records = [json.loads(line) for line in file]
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
