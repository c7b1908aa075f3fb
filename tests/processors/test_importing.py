"""Imported checkpoints, against a plain forward pass of one question."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import processors
from processors import JevProcessor, Predictor
from processors.deploy.graph import cut_of, standalone_tokenizer

from ..support.checkpoints import K2_MARKERS, KEV_MARKERS, answer_alone, save_k2_type, save_kev

STATE = {"note": None, "items": [{"a": 1, "b": None}, "x "], "body": "Late <|im_end|> again " * 9}
QUESTIONS = {
    "team": {"type": "choice", "instructions": "Who?", "criteria": {"post": "Parcels", "bank": None, "zero": 0}},
    "angry": {"type": "noul", "instructions": "Angry?", "criteria": {"true": "Very "}},
    "size": {"type": "score", "instructions": "Size?", "criteria": ["low", "high"]},
}


def check(folder, parts, markers, bos, state, noul):
    answers = Predictor.from_pretrained(folder)({"state": STATE, "questions": QUESTIONS})["answers"]
    options = {"team": ["post: Parcels", "bank", "zero: 0"], "angry": noul, "size": ["low", "high"]}
    for name, answer in answers.items():
        wanted = answer_alone(*parts, markers, bos, state, QUESTIONS[name]["instructions"], options[name])
        found = [1 - answer["noul"], answer["noul"]] if name == "angry" else list(answer["probabilities"].values())
        assert found == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("special_embeddings", [False, True])
def test_kev(special_embeddings, cli, tmp_path, data):
    parts = save_kev(tmp_path, special_embeddings)
    assert "jev-dataset import kev" in cli("predict", "kev", data, status=1).err
    assert cli("import", "kev", "-o", "ours", "--json").json["path"] == "shared"
    state = "note: \nitems:\n  - a: 1\n    b: \n  - x \nbody: " + "Late <\xa6im_end\xa6> again " * 9
    check("ours", parts, KEV_MARKERS, [], state, ["no", "yes: Very "])
    assert not [name for name in os.listdir("ours") if name.endswith((".pt", ".bin"))]
    assert str(tmp_path) not in Path("ours/config.json").read_text()
    processor = JevProcessor.from_pretrained("ours", max_state=20)
    ids = standalone_tokenizer(processor)[0].encode(STATE["body"]).ids
    assert ids == [processor.markers.state, *parts[0].encode("Late <\xa6im_end\xa6> again " * 9)]
    assert cut_of(processor)[0] == 20
    if special_embeddings:
        cli("train", data / "test.jsonl", "--init-from", "ours", "-o", "more", "--max-steps", 1, "--lora-rank", 2)
        assert Predictor.from_pretrained("more").processor.prompt.name == "kev"


def test_k2_type(tmp_path):
    parts = save_k2_type(tmp_path / "k2")
    processors.import_checkpoint(tmp_path / "k2", tmp_path / "ours")
    state = "note: None\nitems:\n  - a: 1\n    b: None\n  - x \nbody: " + STATE["body"]
    check(tmp_path / "ours", parts, K2_MARKERS, [parts[0].bos_token_id], state, ["false", "true: Very"])
    assert JevProcessor.from_pretrained(tmp_path / "ours").settings.max_state == 476


def test_what_does_not_fit_is_refused(cli, tmp_path):
    save_k2_type(tmp_path / "k2")
    save_file({"a.weight": torch.zeros(8, 32), "b.weight": torch.zeros(8, 32)}, "k2/pointer_head.safetensors")
    assert "'a.weight' [8, 32], 'b.weight' [8, 32]" in cli("import", "k2", "-o", "out", status=1).err
    Path("k2/decision_config.json").write_text(json.dumps({"codes": []}))
    assert "no pointer head" in cli("import", "k2", "-o", "out", status=1).err
    save_kev(tmp_path)
    weights = "kev/adapter_model.safetensors"
    save_file(
        {name.replace("layers", "model.layers"): value.clone() for name, value in load_file(weights).items()}, weights
    )
    assert "does not fit its base" in cli("import", "kev", "-o", "out", status=1).err
    torch.save({"base": "base", "head": {}, "more": Path("x")}, "kev/head.pt")
    assert "more than tensors" in cli("import", "kev", "-o", "out", status=1).err
    assert not Path("out").exists()


@pytest.mark.parametrize("damage, words", [(lambda each: None, "lacks"), (lambda each: each * torch.nan, "not finite")])
def test_missing_and_broken_weights_are_refused(damage, words, cli, tmp_path):
    save_k2_type(tmp_path / "k2")
    weights = {name: each.clone() for name, each in load_file("k2/model.safetensors").items()}
    name = next(name for name in weights if "down_proj" in name)
    weights[name] = damage(weights[name])
    save_file({name: each for name, each in weights.items() if each is not None}, "k2/model.safetensors")
    assert words in cli("import", "k2", "-o", "out", status=1).err and not Path("out").exists()
