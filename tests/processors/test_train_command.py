"""train and encode."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import jev_dataset
from processors import JevProcessor, Predictor
from processors.artifacts.policy import Policy
from processors.training.data import RunData
from processors.training.plan import Plan
from processors.training.recipe import make_recipe

from ..support.records import TICKET, make_records, noul, write
from ..support.zoo import make_tokenizer

QUICK = ["--max-steps", 3, "--save-strategy", "no"]


def same_weights(one, other):
    one, other = (load_file(f"{folder}/model.safetensors") for folder in (one, other))
    return all(torch.equal(one[name], other[name]) for name in one)


def training_data(sources, folder, **settings):
    keywords = {"backbone": "tiny", "output_dir": folder, "max_steps": 1, "seed": 0, **settings}
    recipe = make_recipe(None, sources, None, keywords)
    plan = Plan(recipe, RunData(recipe), JevProcessor(make_tokenizer()))
    return plan.data.for_training(plan.processor, plan.sequences, plan.budget)


def test_a_run_learns_calibrates_and_leaves_a_card(trained):
    run = json.loads((trained / "jev_run.json").read_text())
    assert run["split"] == "test"
    assert run["metrics"]["accuracy"] > run["metrics"]["baseline"]["accuracy"] + 0.2
    assert json.loads((trained / "jev_policy.json").read_text())["temperatures"] == run["temperatures"] != {}
    card = (trained / "README.md").read_text()
    assert f"{run['temperatures']['choice']:.3f}" in card
    assert str(trained.parents[1]) not in card
    assert not list(trained.glob("*.bin"))


def test_the_example_runs_with_no_network_and_warns_of_a_collapse(cli):
    result = cli(
        "train", "--example", "--backbone", "tiny", "--tokenizer", "bytes", "--max-steps", 1, "--learning-rate", 1e-9
    )
    assert all(word in result.out for word in ("baseline", "synthetic", "urgency:"))
    assert "collapsed" in result.err
    assert type(Predictor.from_pretrained("jev-example").processor.tokenizer).__name__ == "ByteTokenizer"


def test_the_trainer_reads_no_value_from_the_device_between_logs(cli, backbone, monkeypatch):
    write("data.jsonl", make_records(8))
    readers, original = [], torch.Tensor.__bool__

    def noting(tensor):
        readers.append(Path(sys._getframe(1).f_code.co_filename).name)
        return original(tensor)

    monkeypatch.setattr(torch.Tensor, "__bool__", noting)
    for flags in ([], ["--logging-nan-inf-filter"]):
        cli("train", "data.jsonl", "--backbone", backbone, "-o", "model", *QUICK, *flags)
        assert ("trainer.py" in readers) == bool(flags)


def test_a_run_that_diverges_leaves_no_model(cli, backbone):
    write("data.jsonl", make_records(8))
    flags = ["--backbone", backbone, "-o", "model", "--learning-rate", 1e30, "--warmup-steps", 0]
    assert "diverged" in cli("train", "data.jsonl", *flags, *QUICK, status=1).err
    assert not os.path.exists("model/config.json")


def test_a_restricted_tokenizer_is_fitted_and_test_is_never_calibrated_on(cli, backbone):
    os.mkdir("data")
    write("data/train.jsonl", make_records(20))
    write("data/test.jsonl", make_records(5, seed=1))
    result = cli(
        "train",
        "--seed",
        1,
        "data",
        "--backbone",
        "tiny",
        "--tokenizer",
        f"bpe:40:{backbone}",
        "-o",
        "out",
        "--json",
        *QUICK,
    ).json
    assert (result["split"], result["temperatures"]) == ("test", {})
    assert len(Predictor.from_pretrained("out").processor.tokenizer) == 45


def test_continuing_from_a_model_and_from_an_adapter(cli, trained):
    data, wanted = write("data.jsonl", make_records(8)), Predictor.from_pretrained(trained)
    wanted.policy = Policy()
    still = ["--learning-rate", 1e-12, *QUICK]
    cli("train", data, "--init-from", trained, "--lora-rank", 2, "-o", "adapter", *still)
    cli("train", data, "--init-from", "adapter", "-o", "full", "--no-packing", *still)
    for folder in ("adapter", "full"):
        assert Predictor.from_pretrained(folder)(noul())["answers"]["q"]["noul"] == pytest.approx(
            wanted(noul())["answers"]["q"]["noul"], abs=1e-5
        )
    cli("train", data, "--init-from", "full", "-o", "adapter", *still)
    assert not Path("adapter/adapter_config.json").exists()
    assert "also an input" in cli("train", data, "--init-from", "full", "-o", "full", status=1).err


def test_bad_input_gets_a_message(cli, backbone):
    train = ["train", "--backbone", backbone, "-o", "out"]
    assert "nothing to train on" in cli(*train, write("bare.jsonl", [noul(label=None)]), status=1).err
    Path("long.jsonl").write_text("# note\n" + "\n".join(json.dumps(record) for record in (noul(), TICKET)))
    assert (
        "long.jsonl, line 3, question 'team': question does not fit"
        in cli(*train, "long.jsonl", "--max-len", 40, status=1).err
    )
    assert "no such split" in cli(*train, "long.jsonl", "--eval-split", "dev", status=1).err
    assert "--max-steps" in cli(*train, "long.jsonl", "--streaming", status=1).err
    assert "not from a training run" in cli(*train, "long.jsonl", "-o", ".", status=1).err


@pytest.mark.parametrize("streaming", [False, True])
def test_sources_have_their_own_weight_and_teacher_mix(streaming, tmp_path):
    gold = write(tmp_path / "gold.jsonl", [noul(n) for n in range(300)])
    taught = write(tmp_path / "taught.jsonl", [noul(n, label=None, teacher=0.5) for n in range(300)])
    sources = [{"data": gold, "weight": 3}, {"data": taught, "weight": 1, "teacher_mix": 0.25}]
    rows = list(training_data(sources, tmp_path, streaming=streaming, token_budget=512).take(30))
    mixes = torch.tensor([mix for row in rows for mix in row["teacher_mix"]])
    has_teacher = torch.tensor([share for row in rows for share in row["teacher"][::2]]) > 0
    assert torch.equal(mixes == 0.25, has_teacher)
    assert has_teacher.float().mean() == pytest.approx(0.25, abs=0.06)


def test_the_source_flag(cli, backbone):
    write("a,b.jsonl", [noul(label=None, teacher=0.9)])
    result = cli(
        "train",
        write("a.jsonl", [noul()]),
        "--source",
        "a,b.jsonl,weight=2,teacher-mix=0",
        "--backbone",
        backbone,
        "-o",
        "out",
        "--json",
        *QUICK,
    )
    assert result.json["data"] == ["a.jsonl", "a,b.jsonl"]


@pytest.mark.slow
def test_encoded_shards_train_like_their_records(cli, backbone):
    jev_dataset.load({"train": make_records(21), "validation": make_records(2, seed=1)}).save_to_disk("data")
    train = ["--backbone", backbone, "--json", *QUICK]
    for index in (2, 0):
        cli(
            "encode",
            "data",
            "-o",
            "rows",
            "--backbone",
            backbone,
            "--max-len",
            90,
            "--num-shards",
            3,
            "--shard-index",
            index,
        )
    assert "lacks shard 1 of 3" in cli("train", "rows", "-o", "x", *train, status=1).err
    cli("encode", "data", "-o", "rows", "--backbone", backbone, "--max-len", 90, "--num-shards", 3, "--shard-index", 1)
    stored, raw = (
        cli("train", "rows", "-o", "a", *train).json,
        cli("train", "data", "-o", "b", "--max-len", 90, *train).json,
    )
    assert same_weights("a", "b")
    assert stored["metrics"] == raw["metrics"]
    cli("train", "rows", "-o", "c", "--streaming", "--token-budget", 200, *train)
    assert "max_len 90, not 80" in cli("train", "rows", "-o", "x", "--max-len", 80, *train, status=1).err
    shutil.copytree(backbone, "other")
    other = make_tokenizer()
    other.add_tokens(["parcel"])
    other.save_pretrained("other")
    assert "another tokenizer" in cli("train", "rows", "-o", "x", "--backbone", "other", status=1).err
