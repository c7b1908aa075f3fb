"""What the benchmarks share: arguments, data, one core, timing, peak memory and reporting.

A benchmark has one or more parts. Each is a function that takes the parsed arguments and yields rows of figures.
This module imports no heavy library at load, since `use_one_core` must come before them.
"""

import argparse
import contextlib
import csv
import gzip
import importlib.util
import itertools
import json
import multiprocessing
import os
import random
import re
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path
from unittest import mock

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
NLI = "MoritzLaurer/deberta-v3-base-zeroshot-v2.0"
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
SPEED_SETS = ("nlupp-banking", "banking77", "emobank", "jevbench")
SPLITS = ("train", "validation", "test")
INTENT_QUESTION = {"state": "text", "questions": {"intent": "What does the customer want?"}}


def use_one_core():
    """Limit the libraries to one thread, and quieten them. They read these settings when they are imported."""
    os.environ.update(OMP_NUM_THREADS="1", RAYON_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    os.environ.update(HF_UPDATE_DOWNLOAD_COUNTS="0", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    warnings.simplefilter("ignore")


class Benchmark(argparse.ArgumentParser):
    """A command whose parts all run, unless `--parts` names some."""

    def __init__(self, description, *parts, backbone=None, needs_data=True):
        super().__init__(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
        self.parts = {part.__name__.replace("_", "-"): part for part in parts}
        self.set_defaults(parts=list(self.parts))
        if len(parts) > 1:
            self.add_subset("--parts", self.parts)
        if needs_data:
            self.add_argument("--data", type=Path, required=True, help="a folder that holds the data sets, by name")
        if backbone:
            self.add_argument("--backbone", default=backbone, help="default: %(default)s")

    def add_subset(self, flag, names, default=None):
        self.add_argument(flag, nargs="+", choices=list(names), default=list(default or names))

    def add_reference(self):
        self.add_argument(
            "--reference", type=load_program, help="the path of K2-Type's `jev/encode.py`, if you have it"
        )

    def run(self, argv=None):
        """Print each row as a line of JSON, and return the rows. Whatever else is printed goes to stderr."""
        args = self.parse_args(argv)
        output = sys.stdout
        rows = []
        with contextlib.redirect_stdout(sys.stderr):
            for name in args.parts:
                for figures in self.parts[name](args):
                    rows.append({"part": name, **rounded(figures)})
                    print(json.dumps(rows[-1]), file=output, flush=True)
        return rows


def rounded(value):
    if isinstance(value, dict):
        return {name: rounded(figure) for name, figure in value.items()}
    if isinstance(value, list | tuple):
        return list(map(rounded, value))
    return float(f"{value:.4g}") if isinstance(value, float) else value


def load_program(path):
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def has_peer(package):
    """Tell whether a package that we compare with is installed, and say so if it is not."""
    if importlib.util.find_spec(package):
        return True
    print(f"{package} is not installed, so its figures are left out", file=sys.stderr)
    return False


def read(data, name, split):
    """Return the rows of `data/name/split.csv.gz`, or else the records of `data/name/split.jsonl.gz`."""
    table = data / name / f"{split}.csv.gz"
    if table.exists():
        with gzip.open(table, "rt", encoding="utf-8") as file:
            return list(csv.DictReader(file))
    with gzip.open(data / name / f"{split}.jsonl.gz") as file:
        return [json.loads(line) for line in file]


def read_table(data, name, split):
    """Return a split of Banking77 or CLINC150 as a table with the columns `text` and `intent`."""
    import pandas as pd

    rows = read(data, name, split)
    if name == "banking77":
        rows = [{"text": record["state"], "intent": intent_of(record)} for record in rows]
    return pd.DataFrame(rows)


def intent_of(record):
    return record["questions"]["intent"]["label"]


def first_of_each_intent(records, count):
    seen = {}
    return [record for record in records if next(seen.setdefault(intent_of(record), itertools.count())) < count]


def read_shuffled(data, name):
    """Return a set's training records. The baselines need labels, so an unlabelled question gets its first option."""
    records = read(data, name, "cases" if name == "jevbench" else "train")
    for record in records:
        for question in record["questions"].values():
            first = next(iter(question["criteria"])) if question["type"] == "choice" else 0
            question.setdefault("label", False if question["type"] == "noul" else first)
    random.Random(0).shuffle(records)
    return records


def write_distinct(records, count, path, first=0):
    """Write `count` records, cycling through `records`, with a number in each state and id so that all differ."""
    with open(path, "w", encoding="utf-8") as file:
        for number, record in zip(range(first, first + count), itertools.cycle(records)):
            state = record["state"]
            if isinstance(state, str):
                state = f"{state} #{number}"
            elif isinstance(state, dict):
                state = {**state, "n": number}
            else:
                state = [*state, number]
            file.write(json.dumps({**record, "id": number, "state": state}) + "\n")
    return str(path)


@contextlib.contextmanager
def scratch():
    """Give a temporary folder, which also holds the cache of `datasets`, so that the cache is cold."""
    import datasets

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(datasets.config, "HF_DATASETS_CACHE", Path(folder, "cache")),
    ):
        yield Path(folder)


def timed(function, *args, **kwargs):
    """Return the result, and the CPU seconds that it took."""
    start = time.process_time()
    return function(*args, **kwargs), time.process_time() - start


def seconds(function, *args, **kwargs):
    return timed(function, *args, **kwargs)[1]


def memory_of(pid):
    """Return a process's resident memory in MiB, without the files that it maps. This needs Linux."""
    return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def in_new_process(function, *args):
    """Return the result, and the peak memory of the process that computed it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pid = pool.submit(os.getpid).result()
        future = pool.submit(function, *args)
        peak = memory_of(pid)
        while not wait([future], 0.02).done:
            peak = max(peak, memory_of(pid))
        return future.result(), peak


def states(records):
    from processors.encoding.prompts import render

    return [render(record["state"]) for record in records]


class PlainEncoder:
    """Gives mean-pooled unit vectors with nothing of ours, in fp32 and in batches that are sorted by length."""

    def __init__(self, name):
        from transformers import AutoModel, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModel.from_pretrained(name).eval().requires_grad_(False)

    def __call__(self, texts):
        import torch

        ids = self.tokenizer(texts, truncation=True, max_length=256)["input_ids"]
        vectors = torch.empty(len(texts), self.model.config.hidden_size)
        for chosen in torch.tensor(list(map(len, ids))).argsort().split(64):
            batch = self.tokenizer.pad({"input_ids": [ids[index] for index in chosen]}, return_tensors="pt")
            hidden = self.model(**batch)[0] * batch["attention_mask"][:, :, None]
            vectors[chosen] = torch.nn.functional.normalize(hidden.sum(1))
        return vectors.numpy()


def cached_vectors():
    """Give a context in which each text is read once, since a frozen encoder gives it one vector in every draw."""
    import numpy as np
    import torch

    from processors.methods.biencoder.head import TextReader

    known = {}
    embed = TextReader.embed

    def cached(reader, ids, sizes, is_state):
        texts = np.split(ids, sizes.cumsum()[:-1])
        new = [at for at, text in enumerate(texts) if text.tobytes() not in known]
        if new:
            vectors = embed(reader, np.concatenate([texts[at] for at in new]), sizes[new], is_state[new])
            known.update(zip((texts[at].tobytes() for at in new), vectors))
        return torch.stack([known[text.tobytes()] for text in texts])

    return mock.patch.object(TextReader, "embed", cached)
