"""The public functions give what their commands print, and their docstrings' examples run."""

import doctest
import io
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import TrainerCallback, TrainingArguments

import jev_dataset
import processors
from jev_dataset.example import example_records

from .support.records import noul, read, write

PUBLIC = [getattr(package, name) for package in (jev_dataset, processors) for name in package.__all__]


@pytest.fixture
def small(tmp_path, monkeypatch):
    """The folder "data", with a few of the example's records."""
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    splits = {split: records[: 48 if split == "train" else 16] for split, records in example_records().items()}
    for split, records in splits.items():
        write(f"data/{split}.jsonl", records)
    return splits


@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: f"{public.__module__.split('.')[0]}.{public.__name__}")
def test_the_docstrings_example(public, small, backbone, trained):
    if public is processors.export:
        pytest.importorskip("onnxruntime")
    names = {"jev_dataset": jev_dataset, "processors": processors}
    names |= {"records": small["train"], "backbone": backbone, "model": str(trained)}
    example, output = (
        doctest.DocTestParser().get_doctest(public.__doc__, names, public.__name__, None, 0),
        io.StringIO(),
    )
    failed, attempted = doctest.DocTestRunner().run(example, out=output.write)
    assert attempted and not failed, output.getvalue()


def test_results_are_what_the_commands_print(cli, small, trained):
    write("bad.jsonl", [noul(), noul(None)])
    for result, argv in [
        (jev_dataset.validate("bad.jsonl"), ["validate", "bad.jsonl"]),
        (jev_dataset.stats("data"), ["stats", "data"]),
        (processors.stats("data", "tiny"), ["stats", "data", "--backbone", "tiny"]),
        (processors.show("data", 1), ["show", "data", "--index", 1]),
        (processors.evaluate(trained, "data", resamples=5), ["evaluate", trained, "data", "--resamples", 5]),
    ]:
        status = int(argv[0] == "validate")
        assert cli(*argv, "--json", status=status).json == result.to_dict()
        assert argv[0] == "validate" or cli(*argv).out.rstrip() == repr(result)
        assert "<" in result._repr_html_()


def test_records_in_memory_are_treated_as_files_are(cli, small, trained):
    loaded, predictor = jev_dataset.load("data"), processors.Predictor.from_pretrained(trained)
    cli("split", "data", "-o", "parts", "--seed", 3)
    for given in (loaded, iter(small["train"]), loaded["train"].to_iterable_dataset()):
        parts = jev_dataset.split(given, seed=3)
        assert {name: list(rows) for name, rows in parts.items()} == {
            name: list(rows) for name, rows in jev_dataset.load("parts").items()
        }
    assert processors.evaluate(predictor, loaded).to_dict() == processors.evaluate(trained, "data").to_dict()
    cli("label", trained, "data", "-o", "taught.jsonl")
    taught = processors.label(predictor, loaded)
    assert list(taught) == list(loaded)
    assert [jev_dataset.to_record(row) for row in taught["train"]] == read("taught.jsonl")
    jev_dataset.save(taught["train"], "saved.parquet")
    assert read("saved.parquet") == read("taught.jsonl")


def test_text_stays_text_in_a_notebook():
    hostile = "<script>alert(1)</script>"
    records = [{"state": hostile, "questions": {hostile: {"type": "choice", "criteria": [hostile], "label": hostile}}}]
    for result in (jev_dataset.stats(records), jev_dataset.validate([noul(label=hostile)]), processors.show(records)):
        assert "&lt;script&gt;" in result._repr_html_() and "<script" not in result._repr_html_()


def test_errors_name_keywords_in_python_and_flags_in_the_command(cli, small):
    with pytest.raises(ValueError, match="`streaming` needs `max_steps`"):
        processors.train("data", "tiny", "out", streaming=True)
    train = ["train", "data", "--backbone", "tiny", "-o", "out"]
    assert "--streaming needs --max-steps" in cli(*train, "--streaming", status=1).err
    assert "--on-overflow skip" in cli(*train, "--max-len", 20, status=1).err
    with pytest.raises(jev_dataset.JevError, match=r"train.jsonl, line 1.*`on_overflow='skip'`"):
        processors.train("data", "tiny", "out", max_len=20)
    for function, given in ((processors.train, ("data", "tiny", "out")), (jev_dataset.stats, ("data",))):
        with pytest.raises(TypeError, match="max_stepz"):
            function(*given, max_stepz=1)


def test_given_arguments_and_callbacks_are_used_as_they_are(small, backbone):
    class Noting(TrainerCallback):
        def on_train_end(self, args, state, control, **_):
            self.seen = (args.learning_rate, state.epoch)

    noting, given = Noting(), TrainingArguments("out", use_cpu=True, report_to="none", save_strategy="no")
    before = given.to_dict()
    run = processors.train(small, backbone, args=given, callbacks=[noting])
    assert noting.seen == (5e-5, 3)
    assert given.to_dict() == before
    assert run.predictor(noul()) == processors.Predictor.from_pretrained("out")(noul())
    assert run.evaluation.nll == pytest.approx(processors.evaluate("out", small).nll)


@pytest.mark.parametrize("still", ["backbone", "head"])
def test_a_rate_of_zero_holds_its_weights_still(still, cli, small, trained):
    rates = ["--learning-rate", 0.01 * (still == "head"), "--head-learning-rate", 0.01 * (still == "backbone")]
    cli("train", "data", "--init-from", trained, "-o", "out", "--max-steps", 2, "--save-strategy", "no", *rates)
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (trained, "out"))
    assert {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])} == {
        "head" if still == "backbone" else "backbone"
    }


def test_a_run_is_calm_unless_asked(cli, small, backbone):
    train = ["train", "data", "--backbone", backbone, "-o", "out", "--max-steps", 2, "--logging-steps", 1]
    said = cli(*train).err
    assert {line.partition(":")[0] for line in said.splitlines() if "%|" in line} == {"Training"}
    assert all(words in said for words in ("left, loss ", "(--learning-rate)", "(--token-budget)"))
    assert "{'loss'" not in said
    loud = cli(*train, "--log-level", "info", "--json")
    assert "{'loss'" in loud.err
    assert json.loads(loud.out)["steps"] == 2
