"""A run's identity, its folder, and its checkpoints."""

import contextlib
import io
import json
import os
import resource
import shutil
import stat
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import EarlyStoppingCallback, PreTrainedModel, Trainer, TrainerCallback, TrainingArguments

import processors
from jev_dataset import JevWarning
from jev_dataset.example import example_records
from processors import JevCollator, JevProcessor, PackedDecisionModel, Predictor, compute_metrics
from processors.artifacts.policy import Policy
from processors.cli.main import main
from processors.preparing import EncodedFolder
from processors.training import closing

from ..support.classifiers import save_classifier
from ..support.oracle import build, encode
from ..support.records import flat, make_records, noul, write
from ..support.sentences import save_encoder
from ..support.zoo import ZOO, save_backbone, save_language_model

RECORDS = make_records(8)


@pytest.fixture
def train(cli, backbone):
    write("data.jsonl", RECORDS)

    def run(*flags, data="data.jsonl", **options):
        return cli("train", data, "--backbone", backbone, "-o", "m", "--max-steps", 2, *flags, **options)

    return run


def contents(folder):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_only_the_same_run_resumes(train):
    train()
    before, last = contents("m"), ["--resume-from-checkpoint", "last"]
    assert "other data" in train(*last, data=write("other.jsonl", RECORDS[::-1]), status=1).err
    changes = {"learning_rate": 0.5, "seed": 7, "token_budget": 77, "max_state": 9, "class_weight": "balanced"}
    changes |= {"warmup_steps": 1, "adam_epsilon": 0.1, "lr_scheduler_kwargs": '{"a": 1}', "dtype": "bfloat16"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in changes.items()]
    said = train(*last, *flags, status=1).err.partition("error:")[2]
    assert [name for name in changes if name not in said] == []
    assert contents("m") == before
    moved = shutil.copy("data.jsonl", "moved.jsonl")
    longer = ["--max-steps", 4, "--resume-from-checkpoint", "m/checkpoint-2", "-o", "elsewhere", "--json"]
    done = train(*longer, "--logging-steps", 1, "--save-steps", 3, "--error-rate", 0.1, data=moved)
    assert done.json["steps"] == 4 and "taken to be" not in done.err


def test_class_weights_cannot_be_left_out_of_a_resumed_run(train):
    train("--class-weight", "balanced")
    resume = ["--max-steps", 3, "--resume-from-checkpoint", "m/checkpoint-2"]
    assert "class_weight balanced, not None" in train(*resume, status=1).err
    path = Path("m/checkpoint-2/jev_checkpoint.json")  # an older one has fewer settings
    path.write_text(path.read_text().replace('"class_weight": "balanced",', ""))
    assert "taken to be from this run" in train(*resume).err


def test_an_older_checkpoint_resumes_in_its_own_layout(train, tmp_path):
    encoder = ["--backbone", save_encoder("bert", tmp_path / "bert")]
    data = write("repeating.jsonl", example_records()["train"][:16])
    train(*encoder, "--option-layout", "isolated", data=data)
    Path("m/checkpoint-2/jev_checkpoint.json").unlink()
    done = train(*encoder, "--max-steps", 3, "--resume-from-checkpoint", "last", "--json", data=data)
    assert done.json["processor"]["option_layout"] == "isolated" and "taken to be from this run" in done.err


@pytest.mark.parametrize("name", ZOO)
def test_every_weight_comes_back_from_a_checkpoint(name, tmp_path):
    model, _ = build(name)
    model.save_pretrained(tmp_path)
    other, _ = build(name)
    for parameter in other.parameters():
        parameter.data += 1
    Trainer(other, TrainingArguments(tmp_path, use_cpu=True))._load_from_checkpoint(str(tmp_path))
    for loaded in (other, PackedDecisionModel.from_pretrained(tmp_path)):
        assert all(torch.equal(one, two) for one, two in zip(model.parameters(), loaded.parameters(), strict=True))


def with_older_names(folder):
    path = Path(folder, "model.safetensors")
    weights = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): tensor.clone()
        for name, tensor in load_file(path).items()
    }
    save_file(weights, path, {"format": "pt"})
    return folder


# Each is stored under other names than it has in memory, or has a part that is called "head" or "backbone".
PLAIN = {
    "qwen3_moe": lambda folder: (save_language_model("qwen3_moe", folder, tie_word_embeddings=True), "letters"),
    "mamba": lambda folder: (save_language_model("mamba", folder, vocab_size=720), "letters"),
    "gpt_neox": lambda folder: (save_language_model("gpt_neox", folder), "letters"),
    "bert": lambda folder: (with_older_names(save_classifier("bert", folder)), "entailment-tree"),
    "modernbert": lambda folder: (save_classifier("modernbert", folder), "entailment-tree"),
    "bart": lambda folder: (save_classifier("bart", folder), "entailment"),
}


@pytest.mark.parametrize("shard_size", ["1GB", "3KB"])
@pytest.mark.parametrize("name", PLAIN)
def test_every_weight_comes_back_from_a_plain_models_checkpoint(name, shard_size, tmp_path):
    backbone, layout = PLAIN[name](tmp_path / "backbone")
    model = PackedDecisionModel.from_backbone(backbone, JevProcessor.from_backbone(backbone, option_layout=layout))
    wanted = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    for parameter in model.parameters():
        parameter.data = parameter.data + 1
    Trainer(model, TrainingArguments(tmp_path, use_cpu=True))._load_from_checkpoint(str(tmp_path))
    assert [key for key, tensor in model.state_dict().items() if not tensor.equal(wanted[key])] == []


@pytest.mark.parametrize("name", ["qwen3_moe", "bert"])
def test_early_stopping_saves_one_whole_checkpoint(name, tmp_path):
    backbone, layout = PLAIN[name](tmp_path / "backbone")
    data = {
        split: [noul(f"{split} {n}", label=split == "train") for n in range(4)] for split in ("train", "validation")
    }
    settings = {"option_layout": layout, "early_stopping": 1, "max_steps": 20, "learning_rate": 1e-3, "warmup_steps": 0}
    run = processors.train(data, backbone, tmp_path / "m", **settings)
    last = tmp_path / f"m/checkpoint-{run.record['steps']}"
    best = Path(json.loads((last / "trainer_state.json").read_text())["best_model_checkpoint"])
    saved, of_best, of_last = ((path / "model.safetensors").read_bytes() for path in (tmp_path / "m", best, last))
    assert saved == of_best != of_last


@pytest.mark.parametrize("older", [False, True])
def test_experts_resume_to_the_same_weights(older, train, tmp_path, monkeypatch):
    flags = ["--backbone", save_backbone("qwen3_moe", tmp_path / "moe"), "--max-steps", 4, "--save-steps", 2]
    if older:
        monkeypatch.setattr(PackedDecisionModel, "save_pretrained", PreTrainedModel.save_pretrained)
    train(*flags)
    train(*flags, "-o", "resumed", "--resume-from-checkpoint", "m/checkpoint-2")
    assert Path("m/model.safetensors").read_bytes() == Path("resumed/model.safetensors").read_bytes()


def test_shards_belong_to_one_content_and_a_rerun_goes_on(cli):
    encoding = ["encode", write("data.jsonl", RECORDS), "--backbone", "tiny", "-o", "enc", "--num-shards", 2]
    cli(*encoding, "--shard-index", 0)
    write("data.jsonl", RECORDS[::-1])
    assert "other data" in cli(*encoding, "--shard-index", 1, status=1).err
    write("data.jsonl", RECORDS)
    done = cli(*encoding)
    assert "there already" in done.err and "Encoded 8 records" in done.out
    first = list(EncodedFolder("enc").sequences("train"))
    refused = cli("train", "enc", "--backbone", "tiny", "--tokenizer", "bpe:300", "-o", "m", status=1)
    assert "encoded with --tokenizer bytes" in refused.err

    times = {path: path.stat().st_mtime_ns for path in Path("enc").rglob("*.parquet")}
    shutil.rmtree("enc")
    write("data.jsonl", RECORDS[::-1])
    cli(*encoding)
    for path, time in times.items():
        os.utime(path, ns=(time, time))
    assert list(EncodedFolder("enc").sequences("train")) == first[::-1]


def test_only_our_own_files_are_touched(train, cli):
    train("--lora-rank", 2)
    assert stat.S_IMODE(os.stat("m/adapter_model.safetensors").st_mode) == stat.S_IMODE(os.stat("data.jsonl").st_mode)
    assert "edited" not in train().err
    assert stat.S_IMODE(os.stat("m/model.safetensors").st_mode) == stat.S_IMODE(os.stat("data.jsonl").st_mode)
    own = ["adapter_notes.txt", "tokenizer_notes.json", "model_old.safetensors"]
    for name in [*own, "README.md"]:
        Path("m", name).write_text("mine")
    os.chmod("m/model.safetensors", 0o600)
    said = train().err + cli("calibrate", "m", "data.jsonl").err
    assert "will be replaced" in said and Path("m/README.md").read_text().count("mine\n") == 1
    assert {Path("m", name).read_text() for name in own} == {"mine"} and not Path("m/adapter_config.json").exists()
    assert stat.S_IMODE(os.stat("m/model.safetensors").st_mode) == 0o600


@pytest.mark.filterwarnings("ignore::jev_dataset.JevWarning")
def test_a_saved_model_takes_the_place_of_any_other(trained, exported, classifier, language_model, backbone, tmp_path):
    processor = JevProcessor.from_backbone(backbone)
    adapted = processors.add_lora(PackedDecisionModel.from_backbone(backbone, processor), processor, 2)
    model, nli, export = map(Predictor.from_pretrained, (trained, classifier, exported))
    letters = Predictor.from_pretrained(language_model, option_layout="letters")
    three, two = Predictor.from_pretrained([letters, nli, model]), Predictor.from_pretrained([nli, export])
    record = {"state": "It is late.", "questions": export.questions}
    folder = tmp_path / "m"
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")

    def names(place):
        return {path.relative_to(place) for path in place.rglob("*") if path.is_file() and "README" not in path.name}

    for number, new in enumerate([model, three, two, export, Predictor(adapted, processor), letters, nli, export, two]):
        new.save_pretrained(folder)
        new.save_pretrained(tmp_path / str(number))
        assert names(folder) == names(tmp_path / str(number)) | {Path("notes.txt")}
        assert flat(Predictor.from_pretrained(folder)(record)["answers"]) == pytest.approx(flat(new(record)["answers"]))
    Predictor.from_pretrained(folder).save_pretrained(folder)
    assert flat(Predictor.from_pretrained(folder)(record)["answers"]) == pytest.approx(flat(two(record)["answers"]))

    for old, new in [(Predictor(adapted, processor), model), (letters, nli)]:  # as the stock Trainer saves
        old.save_pretrained(folder)
        new.model.save_pretrained(folder)
        new.processor.save_pretrained(folder)
        assert flat(Predictor.from_pretrained(folder)(record)["answers"]) == pytest.approx(flat(new(record)["answers"]))


@pytest.mark.filterwarnings("ignore::jev_dataset.JevWarning")
def test_saving_destroys_neither_a_backbone_nor_an_adapters_base(trained, classifier, tmp_path):
    backbone, base = shutil.copytree(classifier, tmp_path / "nli"), shutil.copytree(trained, tmp_path / "base")
    before = contents(tmp_path)
    Predictor.from_pretrained([backbone, base]).save_pretrained(backbone)
    loaded = Predictor.from_pretrained(base)
    with pytest.raises(ValueError, match="also an input"):
        Predictor(processors.add_lora(loaded.model, loaded.processor, 2), loaded.processor).save_pretrained(base)
    assert before.items() <= contents(tmp_path).items()


def test_a_second_run_into_a_folder_is_refused(backbone, tmp_path):
    class Intruding(TrainerCallback):
        def on_step_end(self, *_, **__):
            with pytest.raises(FileExistsError, match="another run"):
                processors.train(RECORDS, backbone, tmp_path / "m", max_steps=1)
            self.tried = True

    processors.train(RECORDS, backbone, tmp_path / "m", max_steps=1, callbacks=[intruding := Intruding()])
    assert intruding.tried and Predictor.from_pretrained(tmp_path / "m") and not list(tmp_path.glob("m/.*"))


@contextlib.contextmanager
def file_size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_failed_write_names_its_place_and_changes_nothing(cli, trained, data, backbone):
    shutil.copytree(trained, "m")
    before = contents("m")
    many = write("many.jsonl", [{**noul(n), "id": "x" * 900 + str(n)} for n in range(6000)])
    few, weights = write("few.jsonl", RECORDS), Path(backbone, "model.safetensors").stat().st_size
    cli("evaluate", "m", data / "validation.jsonl")
    for size, argv, place in [
        (4000, ["calibrate", "m", data / "validation.jsonl", "--by-type"], ".json: File too large"),
        (4000, ["evaluate", "m", many], "File too large"),
        (4000, ["validate", many], "scratch database"),
        (4000, ["convert", many, "-o", "out.parquet"], "out.parquet: File too large"),
        (weights // 2, ["train", few, "--backbone", backbone, "-o", "x", "--max-steps", 1], "x: File too large"),
        (weights * 2, ["train", few, "--backbone", backbone, "-o", "y", "--max-steps", 1], "y: "),
    ]:
        with file_size_limit(size):
            said = cli(*argv, status=1).err
        assert "error: cannot write" in said and place in said
    assert contents("m") == before


def test_no_file_holds_the_token_or_a_local_path(train, backbone):
    train("--hub-token", "hf_secret")
    for name, content in contents("m").items():
        assert b"hf_secret" not in content and (backbone.encode() not in content or "checkpoint" in name), name


@pytest.mark.parametrize("metric, pick", [("eval_nll", min), ("rps", min), ("f1", max), ("macro_f1", max)])
def test_the_best_checkpoint_is_the_best(metric, pick, backbone, tmp_path):
    class Watching(TrainerCallback):
        def on_train_end(self, args, state, control, **_):
            self.state = state

    every = {"eval_strategy": "steps", "eval_steps": 4, "save_steps": 4, "max_steps": 12, "learning_rate": 1e-2}
    callbacks = [watching := Watching(), EarlyStoppingCallback(5)]
    best = {"metric_for_best_model": metric, "load_best_model_at_end": True}
    few = {split: records[:32] for split, records in example_records().items() if split != "test"}
    processors.train(few, backbone, tmp_path / "m", callbacks=callbacks, **every, **best)
    key = "eval_" + metric.removeprefix("eval_")
    values = [entry[key] for entry in watching.state.log_history if key in entry]
    assert watching.state.best_metric == pick(values) and len(set(values)) > 1


def stock_trainer(folder, model=None, records=RECORDS, **arguments):
    new, processor = build()
    encoded = encode(processor, records)
    arguments = TrainingArguments(folder, use_cpu=True, max_steps=1, **arguments)
    return Trainer(model or new, arguments, JevCollator(processor), encoded, encoded, compute_metrics=compute_metrics)


def test_the_stock_trainer_is_put_right_or_told(tmp_path):
    trainer = stock_trainer(tmp_path, metric_for_best_model="eval_brier")
    with pytest.warns(JevWarning, match="A lower brier is better"):
        trainer.evaluate()
    assert trainer.args.greater_is_better is False
    with pytest.raises(ValueError, match="cannot be mae"):
        stock_trainer(tmp_path, records=[noul()], metric_for_best_model="mae").evaluate()
    with pytest.raises(ValueError, match="label_smoothing_factor"):
        stock_trainer(tmp_path, label_smoothing_factor=0.1).train()


def test_training_drops_the_calibration_wherever_it_is_held(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "m")
    predictor = Predictor.from_pretrained(folder)
    predictor.model.save_pretrained(folder)
    assert Predictor.from_pretrained(folder).policy.temperatures == predictor.policy.temperatures != {}
    batch = JevCollator(predictor.processor)(list(encode(predictor.processor, [noul()])))
    with pytest.warns(JevWarning, match="temperatures and thresholds were dropped"):
        predictor.model.train()(**batch)
    with pytest.warns(JevWarning, match="weights have changed"):
        assert predictor.policy.is_empty
    predictor.model.save_pretrained(folder)
    assert Predictor.from_pretrained(folder).policy.is_empty


def test_the_trainers_metrics_are_evaluates(trained, data, tmp_path):
    predictor = Predictor.from_pretrained(trained)
    predictor.policy = Policy()
    trainer = Trainer(
        predictor.model,
        TrainingArguments(tmp_path, use_cpu=True),
        JevCollator(predictor.processor),
        compute_metrics=compute_metrics,
    )
    found = trainer.evaluate(encode(predictor.processor, example_records()["test"]))
    wanted = processors.evaluate(predictor, data).summary
    assert [found[f"eval_{name}"] for name in ("f1", "macro_f1", "mae", "rps")] == pytest.approx(
        [wanted[name] for name in ("f1", "macro_f1", "mae", "rps")], abs=1e-4
    )


@pytest.mark.parametrize(
    "flag, value",
    [("--num-train-epochs", v) for v in ("-1", "0", "inf", "nan")]
    + [("--learning-rate", "nan"), ("--metric-for-best-model", "auc")],
)
def test_senseless_settings_are_refused(flag, value, train):
    assert flag in train("--max-steps=-1", f"{flag}={value}", status=1).err and not Path("m").exists()


@pytest.mark.parametrize("value", [0, -1, np.nan, np.inf, "2"])
def test_a_bad_temperature_is_refused_and_can_be_fitted_again(value, cli, trained, data):
    path = shutil.copytree(trained, "m") / Path("jev_policy.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), "temperatures": {"noul": value}}))
    assert "temperature for noul" in cli("predict", "m", data, status=1).err
    cli("calibrate", "m", data)
    cli("predict", "m", data)


def test_continuing_says_that_the_temperature_goes(cli, trained):
    assert (
        "old temperature"
        in cli("train", write("d.jsonl", RECORDS), "--init-from", trained, "-o", "m", "--max-steps", 1).err
    )


def test_the_model_is_in_place_and_alone_before_it_is_scored(train, monkeypatch):
    import gc

    def failing(*_):
        alive = [each for each in gc.get_objects() if type(each) is PackedDecisionModel and id(each) not in before]
        assert [model.backbone.dtype for model in alive] == [torch.bfloat16]
        raise OSError("no memory")

    before = {id(each): each for each in gc.get_objects() if type(each) is PackedDecisionModel}
    monkeypatch.setattr(closing, "_score", failing)
    assert "The model is saved in m" in train("--lora-rank", 2, "--dtype", "bfloat16", status=1).err
    assert load_file("m/adapter_model.safetensors") and Predictor.from_pretrained("m")(noul())


def test_an_early_lack_of_memory_halves_the_budget(train, monkeypatch):
    step, lengths = Trainer.training_step, []

    def limited(self, model, inputs, *others):
        lengths.append(inputs["input_ids"].shape[1])
        if lengths[-1] > lengths[0] * 0.7:
            raise torch.OutOfMemoryError
        return step(self, model, inputs, *others)

    monkeypatch.setattr(Trainer, "training_step", limited)
    data = write("more.jsonl", make_records(60))
    assert "again with half" in train(data=data).err
    assert "lower --token-budget" in train("--token-budget", 9999, data=data, status=1).err


def test_a_narrow_pipe_gets_escapes(tmp_path, monkeypatch):
    path = write(tmp_path / "数据.jsonl", [noul("日本語"), {"state": "日本語", "questions": {"問": {}}}])
    for argv, status in ((["show", path], 0), (["validate", path], 1)):
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(pipe := io.BytesIO(), "cp1252", write_through=True))
        assert main(list(map(str, argv))) == status and b"\\u6570" in pipe.getvalue()
