"""`train` and the other commands, with a bi-encoder."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import processors
from jev_dataset.example import example_records
from processors import Predictor
from processors.artifacts.policy import Policy
from processors.methods.biencoder import few_labels, frozen
from processors.training import setup

from ..support.oracle import encode
from ..support.records import write
from ..support.sentences import save_encoder, save_sentence_encoder

EXAMPLE = example_records()


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_sentence_encoder(tmp_path_factory.mktemp("sentences"))[0]


@pytest.fixture
def train(cli, data, encoder):
    return lambda *flags, **options: cli("train", data, "--backbone", encoder, "--json", *flags, **options)


def test_train_chooses_by_backbone_and_records(cli, encoder, backbone, tmp_path):
    data = write("few.jsonl", EXAMPLE["train"][:40])

    def chosen(source, name, *flags):
        done = cli("train", source, "--backbone", name, "-o", "out", "--max-steps", 1, "--json", *flags)
        return done.json["processor"]["option_layout"], done.err

    own = [
        {"state": "late", "questions": {"q": {"type": "noul", "instructions": f"Is it {n % 8}?", "label": True}}}
        for n in range(64)
    ]
    for source, name, layout, reason in [
        (data, encoder, "bi-encoder", "options repeat"),
        (data, save_encoder("deberta-v2", tmp_path / "deberta"), "bi-encoder", "options repeat"),
        (write("own.jsonl", own), encoder, "isolated", "questions of their own"),
        (data, backbone, "sequential", "decoder"),
    ]:
        found, said = chosen(source, name)
        assert found == layout and f"The layout is {layout}, since" in said and reason in said
    assert chosen(data, encoder, "--option-layout", "isolated")[0] == "isolated"
    assert processors.JevProcessor.from_backbone(encoder).option_layout == "isolated"


def test_a_frozen_backbone_stays_and_fine_tuning_beats_it(train, encoder, cli, data):
    still = train("-o", "still", "--freeze-backbone").json
    weights, start = load_file("still/model.safetensors"), load_file(f"{encoder}/model.safetensors")
    assert still["steps"] == 0 and all(torch.equal(weights[f"backbone.{name}"], start[name]) for name in start)
    assert still["metrics"]["nll"] < 0.9 * still["metrics"]["baseline"]["nll"]
    tuned = train("-o", "tuned", "--learning-rate", 3e-3, "--num-train-epochs", 4).json
    assert tuned["frozen"]["frozen"]["nll"] == pytest.approx(still["metrics"]["nll"], abs=1e-4)
    assert tuned["metrics"]["nll"] < 0.9 * still["metrics"]["nll"] and not tuned["frozen"]["kept"]
    assert cli("evaluate", "tuned", data, "--json").json["nll"] == pytest.approx(tuned["metrics"]["nll"], abs=1e-5)
    assert not list(Path("tuned").glob(".*partial"))


@pytest.mark.parametrize("rate, words", [(5, "did harm"), (1e30, "diverged")])
def test_harmful_fine_tuning_is_undone(rate, words, train, cli, data, encoder):
    done = cli("train", data, "--backbone", encoder, "-o", "out", "--max-steps", 6, "--learning-rate", rate)
    train("-o", "still", "--freeze-backbone")
    assert words in done.out + done.err and ("fine-tuned" in done.out) == (words == "did harm")
    assert Path("out/model.safetensors").read_bytes() == Path("still/model.safetensors").read_bytes()


def test_an_adapter_holds_the_table(train, cli, data):
    run = train("-o", "adapter", "--lora-rank", 2, "--learning-rate", 1e-2, "--num-train-epochs", 3).json
    assert not run["frozen"]["kept"] and not Path("adapter/model.safetensors").exists()
    Predictor.from_pretrained("adapter").save_pretrained("merged")
    assert cli("evaluate", "merged", data, "--json").json["nll"] == pytest.approx(run["metrics"]["nll"], abs=1e-4)
    assert run["metrics"]["nll"] < run["frozen"]["frozen"]["nll"]


def test_continuing_keeps_old_lines_and_learns_new_ones(train, cli):
    train("-o", "first", "--freeze-backbone")
    more = [{"state": "x" * n, "questions": {"long": {"type": "noul", "label": n > 5}}} for n in range(1, 11)]
    cli("train", write("more.jsonl", more), "--init-from", "first", "-o", "second", "--freeze-backbone")
    first, second = map(Predictor.from_pretrained, ("first", "second"))
    first.policy = Policy()
    assert second(EXAMPLE["test"][0])["answers"]["angry"] == pytest.approx(
        first(EXAMPLE["test"][0])["answers"]["angry"]
    )
    assert second.model.config.learnt_pairs == first.model.config.learnt_pairs + 2
    refused = cli("train", "more.jsonl", "--init-from", "first", "-o", "x", "--option-layout", "isolated", status=1)
    assert "is a bi-encoder" in refused.err


def test_options_of_their_own_are_learnt_from_their_text(cli, encoder):
    asked = [{"type": "choice", "criteria": [f"yes {n}", f"no {n}"], "label": f"no {n}"} for n in range(90)]
    records = [{"state": f"case {n}", "questions": {"q": question}} for n, question in enumerate(asked)]
    splits = {"train": records[:70], "test": records[70:]}
    run = processors.train(splits, encoder, "out", option_layout="bi-encoder", freeze_backbone=True)
    assert run.evaluation.accuracy == 1 and run.predictor.model.config.learnt_pairs == 0 < run.record["steps"]


@pytest.mark.slow
def test_streams_encoded_folders_and_samples(train, cli, data, encoder, monkeypatch):
    wanted = train("-o", "plain", "--freeze-backbone").json["metrics"]["nll"]
    cli("encode", data, "--backbone", encoder, "--option-layout", "bi-encoder", "-o", "encoded")
    stored = cli("train", "encoded", "--backbone", encoder, "-o", "stored", "--freeze-backbone", "--json").json
    streamed = train("-o", "streamed", "--streaming", "--max-steps", 2).json["frozen"]["frozen"]
    assert stored["metrics"]["nll"] == pytest.approx(wanted) == pytest.approx(streamed["nll"], abs=0.03)
    monkeypatch.setattr(frozen, "_SEQUENCES", 1)
    assert "a sample of 256" in train("-o", "sampled", "--freeze-backbone").err


def test_every_command_takes_an_encoder_zero_shot(cli, data, encoder):
    before = Path(encoder, "config.json").read_bytes()
    for argv in (["predict"], ["evaluate"], ["label", "-o", "taught.jsonl"]):
        assert cli(argv[0], encoder, data / "test.jsonl", *argv[1:]).err.count("zero-shot") == 1
    assert "teacher" in json.loads(Path("taught.jsonl").read_text().splitlines()[0])["questions"]["team"]
    assert "not a decision model" in cli("calibrate", encoder, data, status=1).err
    assert Path(encoder, "config.json").read_bytes() == before
    assert "billing" in cli("show", data, "--backbone", encoder, "--option-layout", "bi-encoder").out


@pytest.mark.parametrize("flags, used", [([], True), (["--bf16", "false"], False)])
def test_native_bf16_is_used_unless_refused(flags, used, train, monkeypatch):
    seen, forward = set(), torch.nn.Linear.forward
    monkeypatch.setattr(setup, "has_quick_bf16", lambda width: True)
    monkeypatch.setattr(
        torch.nn.Linear, "forward", lambda *given: (y := forward(*given), seen.add((y.dtype, y.requires_grad)))[0]
    )
    assert ("in bf16" in train("-o", "out", "--max-steps", 2, *flags).err) == used == ((torch.bfloat16, True) in seen)
    assert {tensor.dtype for tensor in load_file("out/model.safetensors").values()} == {torch.float32, torch.int64}


def test_few_labels_get_each_options_text_as_an_example(encoder):
    records = [{**record, "questions": {"team": record["questions"]["team"]}} for record in EXAMPLE["train"][:8]]
    processor = processors.JevProcessor.from_backbone(encoder, option_layout="bi-encoder")
    team = records[0]["questions"]["team"]
    texts = {name: processor.prompt.option("choice", name, about) for name, about in team["criteria"].items()}
    wanted = encode(processor, [{"state": texts[name], "questions": {"q": {**team, "label": name}}} for name in texts])
    found = few_labels.with_options_as_states(encode(processor, records), processor)
    assert all(found[8:][name] == wanted[:][name] for name in ("input_ids", "gold", "question_types"))
    assert len(few_labels.with_options_as_states(encode(processor, records[:7]), processor)) == 7


def test_with_few_labels_the_confidence_comes_back(encoder, tmp_path):
    records = [{**record, "questions": {"team": record["questions"]["team"]}} for record in EXAMPLE["train"][:7]]
    still = processors.train(records, encoder, tmp_path / "still", freeze_backbone=True)
    idle = processors.train(records, encoder, tmp_path / "idle", learning_rate=0, max_steps=1)
    torch.testing.assert_close(idle.predictor.model.head.table, still.predictor.model.head.table, atol=1e-2, rtol=0)


def taught(count):
    asked = {"type": "noul", "instructions": "Is it late?"}
    return [
        {"state": f"{'late' if n % 2 else 'thanks'} {n}", "questions": {"q": {**asked, "teacher": 0.1 + n % 2 * 0.8}}}
        for n in range(count)
    ]


@pytest.mark.parametrize("flags", [[], ["--class-weight", "balanced"], ["--option-layout", "passages"]])
def test_a_frozen_student_needs_no_label(flags, cli, encoder):
    done = cli(
        "train", write("taught.jsonl", taught(60)), "--backbone", encoder, "-o", "m", "--freeze-backbone", *flags
    )
    student = Predictor.from_pretrained("m")
    assert "calibrates" not in done.err and "not scored" in done.out
    assert student("late 99")["answers"]["q"]["noul"] > 0.5 > student("thanks 98")["answers"]["q"]["noul"]


def test_a_student_reads_the_tables_that_its_teacher_labelled(cli, encoder):
    origin = {"jev_table": {"state": "message", "id": "key"}}
    records = [record | origin for record in taught(8)]
    cli("train", write("taught.jsonl", records), "--backbone", encoder, "-o", "m", "--freeze-backbone")
    Path("new.csv").write_text("key,message\nk1,late 99\n")
    wanted = Predictor.from_pretrained("m")("late 99")["answers"]["q"]["noul"]
    response = cli("predict", "m", "new.csv").json
    assert (response["id"], response["answers"]["q"]["noul"]) == ("k1", pytest.approx(wanted, abs=1e-5))


def test_early_stopping_on_teachers_alone_is_refused(encoder, tmp_path):
    with pytest.raises(ValueError, match="validation split needs labels"):
        processors.train({"train": taught(8), "validation": taught(4)}, encoder, tmp_path, early_stopping=1)
