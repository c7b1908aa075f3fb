"""Each benchmark runs at a tiny size, on synthetic data in the shapes of its data sets, with tiny random models."""

import contextlib
import gzip
import importlib.util
import itertools
import json
import math
import random
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import processors
from benchmarks import (
    after_launch,
    corpus,
    encoding,
    fixed_questions,
    general,
    gpu,
    harness,
    imperfect_labels,
    long_states,
    no_labels,
    own_questions,
    serving,
    support_table,
    thresholds,
    training,
    unseen,
)
from jev_dataset.example import example_records

from .support.classifiers import NLI, save_classifier
from .support.processes import python
from .support.records import FIXTURES, ROOT, flat
from .support.sentences import save_sentence_encoder
from .support.zoo import ZOO

pytestmark = pytest.mark.filterwarnings("ignore")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc, or pins a core")
INTENTS = ["card payment", "lost parcel", "password not working", "transfer"]
FILLERS = ["please", "now", "my", "the", "help", "I need", "this week", "it is"]
PEERS = ("any2jev", "cleanlab", "lm_eval", "setfit")


def choice(label, criteria):
    return {"type": "choice", "instructions": "Which?", "criteria": criteria, "label": label}


def intent_rows(count, rng):
    """Return texts that name their intent, so that even a random encoder can learn them."""
    return [
        {"text": f"{intent} {intent} {' '.join(rng.sample(FILLERS, 3))}", "intent": intent}
        for intent in itertools.islice(itertools.cycle(INTENTS), count)
    ]


def intent_records(count, rng):
    rows = intent_rows(count, rng)
    return [{"state": row["text"], "questions": {"intent": choice(row["intent"], INTENTS)}} for row in rows]


def contract(number, rng):
    """Return a state that is too long for the encoder, whose first sentence decides its question."""
    label = ["yes", "no"][number % 2]
    clause = {"yes": "My refund has not been paid.", "no": "The box came crushed."}[label]
    text = " ".join([clause, *(f"Then {' '.join(rng.sample(FILLERS, 8))}." for _ in range(8))])
    return {
        "state": text,
        "questions": {"paid": choice(label, ["yes", "no"])},
        "evidence": {"paid": [[0, len(clause)]]},
    }


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    """The folder that `--data` names."""
    folder = tmp_path_factory.mktemp("sets")
    rng = random.Random(0)
    examples = iter(example_records()["train"])

    def write(name, records):
        (folder / name).parent.mkdir(exist_ok=True)
        if ".csv" in name:
            pd.DataFrame(records).to_csv(folder / name, index=False)
        else:
            (folder / name).write_bytes(gzip.compress("".join(json.dumps(each) + "\n" for each in records).encode()))

    def take(count, source="example"):
        return [{**record, "source": source} for record in itertools.islice(examples, count)]

    def one_question_each(records):
        return [
            {**record, "questions": dict([list(record["questions"].items())[at % 3]])}
            for at, record in enumerate(records)
        ]

    for split, count in zip(harness.SPLITS, (128, 24, 24)):
        write(f"banking77/{split}.jsonl.gz", intent_records(count, rng))
        write(f"clinc150/{split}.csv.gz", intent_rows(count, rng))
        write(f"clinc150-off-topic/{split}.csv.gz", [{"text": f"QZX ### {split} {n}"} for n in range(8)])
        write(f"contract-nli/{split}.jsonl.gz", [contract(number, rng) for number in range(count // 8)])
        for name in ("emobank", "nlupp-banking", "mctest"):
            write(f"{name}/{split}.jsonl.gz", take(count // 4))
    write("jevbench/cases.jsonl.gz", take(8))
    for name in unseen.SUITES:
        write(f"unseen/{name}.jsonl.gz", one_question_each(take(6, name)))
    for name in ("sgd-train", "snips"):
        write(f"mix/{name}.jsonl.gz", take(8, name))
    return folder


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_sentence_encoder(tmp_path_factory.mktemp("benchmarks"))[0]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """The folder of an NLI model that transformers' zero-shot pipeline can read too."""
    label2id = {label: at for at, label in enumerate(NLI)}
    return save_classifier("bert", tmp_path_factory.mktemp("nli"), label2id=label2id)


@pytest.fixture
def run(sets, monkeypatch, capsys):
    """Runs a benchmark in this process, with no peers and one training step, and returns the rows that it printed."""
    train = processors.train

    def briefly(*args, **settings):
        is_frozen = settings.get("freeze_backbone") or "init_from" in settings
        return train(*args, **settings, **{} if is_frozen else {"max_steps": 1})

    def stored_export(model, folder, int8=False):
        """Making an export takes many seconds, and has tests of its own."""
        is_nli = isinstance(model, processors.Predictor) and not model.questions
        shutil.copytree(FIXTURES / ("v5/open-export" if is_nli else "v3/export"), folder)

    monkeypatch.setattr(processors, "train", briefly, raising=False)
    monkeypatch.setattr(processors, "export", stored_export, raising=False)
    thread = ThreadPoolExecutor(1)  # only one, since transformers breaks for good if two load a model at once
    monkeypatch.setattr(harness, "ProcessPoolExecutor", lambda *_: contextlib.nullcontext(thread))
    for peer in PEERS:
        monkeypatch.setitem(sys.modules, peer, None)

    def run(module, flags, *more, **constants):
        for name, value in constants.items():
            monkeypatch.setattr(module, name, value)
        capsys.readouterr()
        module.main([*map(str, more), *flags.split(), *([] if module is gpu else ["--data", str(sets)])])
        rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
        assert all(math.isfinite(value) for value in flat(rows).values() if isinstance(value, float))
        return rows

    return run


def column(rows, name):
    return [row[name] for row in rows if name in row]


def are_shares(values):
    values = list(values)
    return bool(values) and all(0 <= value <= 1 for value in values)


def test_the_docs_name_every_benchmark_and_no_other():
    scripts = {path.stem for path in (ROOT / "benchmarks").glob("*.py")} - {"__init__", "harness"}
    named = set(re.findall(r"benchmarks\.(\w+)", (ROOT / "docs" / "results.md").read_text()))
    assert named | {"support_table"} == scripts
    assert all(name in globals() for name in scripts)


@needs_linux
def test_peak_memory_is_that_of_the_new_process():
    size, peak = harness.in_new_process(eval, "len([b'x' * (64 << 20), __import__('time').sleep(0.5)][0])")
    assert size >> 20 < peak < harness.memory_of("self")


def test_only_a_command_is_limited_to_one_core(tmp_path):
    package = shutil.copytree(ROOT / "benchmarks", tmp_path / "benchmarks")
    (package / "probe.py").write_text("import os; print(os.environ['OMP_NUM_THREADS'])")
    assert python("-m", "benchmarks.probe", cwd=tmp_path, OMP_NUM_THREADS=3).stdout == "1\n"
    assert python("-c", "import benchmarks.probe", cwd=tmp_path, OMP_NUM_THREADS=3).stdout == "3\n"


def test_fixed_questions(run, encoder):
    flags = "--rows emobank --methods frequencies untrained regression setfit frozen"
    rows = run(fixed_questions, flags, "--backbone", encoder)
    *methods, untrained, frozen = rows
    assert column(methods, "method") == ["frequencies", "untrained", "regression", "frozen"]
    assert all(are_shares([row["accuracy"], row["f1"]]) and row["score_nll"] > 0 for row in methods)
    assert untrained["new_intents"] == frozen["new_intents"] == 1 and are_shares(column(rows, "accuracy"))


def test_a_few_shot_row_has_the_first_records_of_each_intent(run, sets, encoder):
    splits = fixed_questions.splits_of(sets, "banking77-5")
    assert list(splits) == ["train", "test"] and splits["train"] == harness.read(sets, "banking77", "train")[:20]
    flags = "--parts methods --rows banking77-5 --methods frequencies regression"
    chance, regression = column(run(fixed_questions, flags, "--backbone", encoder), "accuracy")
    assert chance == 1 / len(INTENTS) < regression


def test_imperfect_labels(run, sets, encoder):
    pooled, plain, balanced, review = run(
        imperfect_labels, "--shots 5 --pools off-topic --seeds 0", "--backbone", encoder
    )
    sizes = [len(imperfect_labels.with_pool(sets, 5, pool, 0)) for pool in imperfect_labels.POOLS]
    assert sizes[0] == 5 * len(INTENTS) < sizes[2] < sizes[1] < sizes[3] == pooled["rows"]
    assert [plain["class_weight"], balanced["class_weight"]] == [None, "balanced"]
    assert min(pooled["accuracy"], plain["macro_f1"], balanced["skewed_macro_f1"]) > 1 / len(INTENTS)
    assert 0 < review["found"] <= review["flipped"] == sizes[1] // 20


def test_thresholds(run, encoder):
    simulated = run(thresholds, "--parts simulated --draws 40")
    assert column(simulated, "confidence") == list(thresholds.CONFIDENCES)
    assert all(0 < row["keeps"] < 1 and row["misses"] < 0.2 for row in simulated)
    (tables,) = run(thresholds, "--parts small-tables --draws 1 --rows 100", "--backbone", encoder)
    assert tables["draws"] == 1 and tables["draws_that_automate_nothing"] == (tables["automated"] == 0)


@needs_linux
def test_long_states(run, encoder):
    rows = run(long_states, "--methods frequencies tf-idf untrained frozen --tokens 200", "--backbone", encoder)
    frequencies, words, _, frozen, prediction, step = rows
    assert all(low <= mean <= high for mean, low, high in column(rows, "accuracy"))
    assert frequencies["accuracy"][0] < words["accuracy"][0]
    assert are_shares([*frozen["evidence"], frozen["changed_without_top"], frozen["changed_without_random"]])
    assert [prediction["work"], step["work"]] == ["prediction", "training step"] and step["peak_mib"] > 0


def test_own_questions(run, language_model):
    rows = run(own_questions, "--rows likelihood-0 letters-0 likelihood-100", "--backbone", language_model)
    assert column(rows, "row") == ["likelihood-0", "letters-0", "likelihood-100"]
    assert all(row["questions"] == 6 and row["interval"][0] <= row["accuracy"] <= row["interval"][1] for row in rows)


def test_unseen(run, encoder, classifier):
    rows = run(unseen, "--suites jabr", encoder, f"{classifier}+{encoder}")
    assert rows[0]["accuracy"] == pytest.approx(np.mean([1 / 4, 1 / 2, 1 / 3]), abs=1e-3)
    assert set(column(rows, "suite")) == {"jabr"} and column(rows, "debias") == [True, False] * 2
    assert are_shares(column(rows, "accuracy")) and len(column(rows, "unflipped")) == 2


def test_general(run, sets, classifier, tmp_path):
    assert set(general.build_corpus(sets, 8)["train"]["source"]) == {"sgd-train"}
    rows = run(general, "--records 8", tmp_path, "--backbone", classifier)
    assert column(rows, "model") == ["untrained", "trained"] and are_shares(column(rows, "accuracy"))
    assert (tmp_path / "model.safetensors").exists()


def test_no_labels(run, encoder, classifier):
    models = ["--backbone", encoder, "--nli", classifier]
    steps, *path, banking, clinc = run(no_labels, "--draws 1 --pools off-topic", *models, LABELLED=[40], FEW_TEXTS=2)
    assert list(steps["seconds"])[:2] == ["label", "train"]
    assert column(path, "teacher") == [True, False] and path[-1]["model"] == "pipeline"
    assert are_shares(row[name] for row in path for name in ("intent", "transfer", "urgency"))
    assert path[0]["intent"] == 1 / len(INTENTS) < path[-2]["intent"]
    assert banking["texts"] == clinc["texts"] == 128 + 16 and are_shares([banking["trained"], clinc["untrained"]])


def test_after_launch(run, encoder):
    sizes = {"HELD_OUT_INTENTS": 1, "FIRST_ROWS": 8, "DRIFT_ROWS": 24, "TRAFFIC": 36}
    *pairs, new_class, corrections, drift = run(after_launch, "--draws 1", "--backbone", encoder, **sizes)
    assert column(pairs, "others") == ["off topic", "off topic", "other intents"]
    assert all(row["auroc"]["familiarity"] > 0.5 for row in pairs)
    assert new_class["recall"] > 0 and corrections["corrections"] > 0
    assert are_shares([corrections["further"], corrections["afresh"], drift["false_alarms"], drift["found"]])


def test_encoding(run, backbone):
    rows = run(
        encoding, "--records 20 --baseline-records 5 --rounds 1 --sets banking77 jevbench", "--backbone", backbone
    )
    one_question, three_questions = column(rows, "bytes_a_record")
    assert 0 < one_question < three_questions
    contestants = {"ours", "with_fastokens"} if importlib.util.find_spec("fastokens") else {"ours"}
    assert all(set(row["records_a_second"]) == contestants for row in rows)


def test_training(run, backbone, classifier):
    shapes = {"SMOLLM2": {name: ZOO["llama"][0][name] for name in training.SMOLLM2}}
    shapes["HYBRID"] = {name: value for name, value in ZOO["qwen3_5_text"][0].items() if name != "vocab_size"}
    rows = run(training, "--records 2", "--backbone", backbone, "--nli", classifier, **shapes)
    assert column(rows, "data") == ["four-sets", "nlupp-banking", "jevbench"] and column(rows, "questions")[1:] == [
        6,
        6,
    ]
    assert column(rows, "training") == [False, True] and max(column(rows, "loss_difference")) < 1e-4
    assert column(rows, "layout") == ["entailment", "entailment-tree"]


@needs_linux
def test_serving(run, encoder, classifier, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    models = ["--backbone", encoder, "--nli", classifier]
    server, *forms, int8 = run(serving, "--forms int8 --records 3", *models, WARM_UP=1, TASKS="snips")
    assert server["requests"] == 3 * 6 and server["one_client_ms"]["p50"] <= server["one_client_ms"]["p99"]
    assert column(forms, "form") == ["torch", "int8"]
    assert int8["records"] == 3 and int8["interval"][0] <= int8["gain"] <= int8["interval"][1]


@needs_linux
def test_corpus(run, backbone, encoder):
    rows = run(corpus, "--sizes 24", "--backbone", backbone, "--encoder", encoder, SOURCES=2)
    assert column(rows, "step") == ["load", "validate", "convert", "load Parquet", "encode", "mix"]
    assert list(zip(column(rows, "job"), column(rows, "workers"))) == [*itertools.product(["convert", "label"], [1, 2])]
    assert set(column(rows, "records")) == {24} and min(column(rows, "peak_mib")) > 0


def test_gpu(run, encoder, backbone):
    shapes = dict.fromkeys(["emobank", "jevbench"], gpu.SHAPES["emobank"])
    tokenizers = ["--encoder", encoder, "--decoder", backbone]
    rows = run(gpu, "--cpu --paths mask tiles", *tokenizers, SHAPES=shapes, STEPS=1)
    assert len(column(rows, "error")) == 2 and max(column(rows, "error")) < gpu.TOLERANCE
    assert [row["path"] for row in rows if "of_reference" in row][::2] == ["reference", "mask", "tiles"]
    assert [row["layout"] for row in rows if row.get("budget")] == [case.layout for case in gpu.CASES]


def test_support_table(capsys):
    support_table.main(["--architectures", "mistral", "bert"])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[:3] for row in rows] == [
        ["`mistral`", "tiles", "causally, with a window"],
        ["`bert`", "tiles", "both ways"],
    ]
    assert all(float(error) < 1e-4 and leak == "0" for *_, error, leak in rows)
