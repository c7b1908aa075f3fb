"""Language models through the commands: with no labels, calibrated, trained, resumed and served by others."""

import json
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import processors
from jev_dataset.example import example_records
from processors import JevProcessor, PackedDecisionModel, Predictor

from ..support.oracle import encode
from ..support.processes import python
from ..support.records import read, write
from ..support.zoo import save_backbone, save_language_model

pytestmark = pytest.mark.filterwarnings("ignore::jev_dataset.JevWarning")
FEW = {split: records[: 40 if split == "train" else 16] for split, records in example_records().items()}
QUICK = {"max_steps": 2, "save_strategy": "no"}


def shares(response):
    answers = response["answers"]
    return [
        answers["angry"]["noul"],
        *answers["team"]["probabilities"].values(),
        *answers["urgency"]["probabilities"].values(),
    ]


@pytest.mark.parametrize("layout", ["likelihood", "letters"])
def test_no_labels_are_needed(layout, language_model, cli):
    asked, path = ["--option-layout", layout], write("in.jsonl", FEW["test"])
    cli("predict", language_model, path, "-o", "out.jsonl", *asked)
    cli("label", language_model, path, "-o", "taught.jsonl", *asked)
    first = json.loads(Path("out.jsonl").read_text().splitlines()[0])
    assert read("taught.jsonl")[0]["questions"]["angry"]["teacher"] == pytest.approx(shares(first)[0], abs=1e-5)
    found = cli("calibrate", language_model, path, "-o", "m", "--error-rate", 1, "--json", *asked).json
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (language_model, "m"))
    assert all(torch.equal(after.get(name, after.get(f"backbone.{name}")), each) for name, each in before.items())
    assert cli("evaluate", "m", path, "--json").json["nll"] == pytest.approx(found["after"]["nll"], abs=1e-4)
    assert "needs_review" in Predictor.from_pretrained("m")(FEW["test"][0]["state"])["answers"]["team"]
    with pytest.raises(processors.UnsupportedBackbone, match=f"{layout} layout cannot be exported"):
        pytest.importorskip("onnxruntime") and processors.export("m", "onnx")


def test_bare_answers_are_left_alone_and_read_no_neutral_state(language_model, monkeypatch):
    predictor = Predictor.from_pretrained(language_model, option_layout="likelihood")
    offers = [["late", "lost"], {"A": "late", "B": "lost"}, {"ending0": "late", "ending1": "lost"}]
    records = [{"state": "Hello.", "questions": {"q": {"type": "choice", "criteria": offer}}} for offer in offers]
    raw = predictor.with_debias(False)(records[0])["answers"]["q"]["probabilities"]
    monkeypatch.delattr("processors.scorers.unlearnt.neutral_logits")
    for response in predictor(records):
        assert list(response["answers"]["q"]["probabilities"].values()) == pytest.approx(list(raw.values()), abs=1e-5)


@pytest.mark.parametrize(
    "name, is_large, file, layout",
    [
        ("llama", False, None, "likelihood"),
        ("llama", True, None, "letters"),
        ("llama", False, "decision.json", "letters"),
        ("bloom", False, None, "letters"),
    ],
)
def test_a_chat_model_is_asked_as_suits_its_size(name, is_large, file, layout, tmp_path, monkeypatch):
    folder = save_language_model(name, tmp_path)
    size = sum(tensor.numel() for tensor in load_file(tmp_path / "model.safetensors").values())
    monkeypatch.setitem(vars(processors.methods.method_of("letters")), "fewest_parameters", size + (not is_large))
    if file:
        (tmp_path / file).write_text("{}")
    chosen, named = (
        processors.evaluate(folder, FEW["test"][:2], resamples=0, **given) for given in ({}, {"option_layout": layout})
    )
    assert chosen.nll == pytest.approx(named.nll)


def test_train_chooses_the_layout(language_model, backbone, tmp_path, capsys):
    def chosen(start, **settings):
        run = processors.train({"train": FEW["train"][:4]}, start, tmp_path / "m", **QUICK, **settings)
        assert f"The layout is {run.record['processor']['option_layout']}, since" in capsys.readouterr().err
        return run.record["processor"]["option_layout"]

    assert chosen(language_model) == "likelihood"
    assert chosen(save_language_model("bloom", tmp_path / "bloom")) == "letters"  # only its probe tells
    assert chosen(backbone) == chosen(language_model, head_learning_rate=1e-3) == "sequential"
    assert JevProcessor.from_backbone(language_model).option_layout == "sequential"


def test_likelihood_learns_and_shows_the_untrained_backbone(language_model, tmp_path):
    data = {"train": example_records()["train"][:240], "test": FEW["test"]}
    run = processors.train(data, language_model, tmp_path, learning_rate=5e-3, token_budget=400, save_strategy="no")
    untrained = processors.evaluate(language_model, FEW["test"], option_layout="likelihood", resamples=0)
    assert run.record["untrained"]["nll"] == pytest.approx(untrained.nll) and "untrained backbone" in repr(run)
    assert run.evaluation.accuracy > 0.7 > untrained.accuracy and run.predictor.model.config.learnt_pairs == 9


def test_biases_start_at_the_label_frequencies(language_model):
    processor = JevProcessor.from_backbone(language_model, option_layout="likelihood")
    model = PackedDecisionModel.from_backbone(language_model, processor)
    asked = [
        {
            "type": "choice",
            "criteria": ["a", "a much longer option"],
            "label": "a much longer option"[: 1 + 30 * (n % 4 > 0)],
        }
        for n in range(40)
    ]
    records = [{"state": "Hello", "questions": {"q": each}} for each in asked]
    assert processors.fit_head(model, processor, encode(processor, records)).pairs == 2
    assert Predictor(model, processor)(records[0])["answers"]["q"]["probabilities"]["a"] == pytest.approx(
        10.5 / 41, abs=1e-4
    )


STOCK = """
import json, sys, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
decide = transformers.pipeline("decision", model=model, tokenizer=sys.argv[1])
print(json.dumps({"answers": decide(sys.argv[2])}))
assert not {"processors", "jev_dataset"} & set(sys.modules)
"""


@pytest.mark.slow
def test_letters_train_and_stock_transformers_serves_them(language_model, tmp_path):
    pytest.importorskip("transformers.decision")
    asked = {"type": "choice", "instructions": "?", "criteria": ["late", "lost"]}
    easy = [
        {"state": f"{word} {n}", "questions": {"q": {**asked, "label": word}}}
        for n in range(60)
        for word in ("late", "lost")
    ]
    given = {
        "option_layout": "letters",
        "shuffle_options": False,
        "learning_rate": 1e-2,
        "max_steps": 40,
        "token_budget": 100,
    }
    run = processors.train({"train": easy[:80], "validation": easy[80:]}, language_model, tmp_path, **given)
    assert run.evaluation.accuracy > 0.95 > 0.7 > run.record["untrained"]["accuracy"]
    assert json.loads((tmp_path / "decision.json").read_text())["temperature"] == run.record["temperatures"]
    request = {
        **FEW["test"][0],
        "questions": {
            name: {key: each[key] for key in each if key != "label"}
            for name, each in FEW["test"][0]["questions"].items()
        },
    }
    served = json.loads(python("-c", STOCK, tmp_path, json.dumps(request)).stdout)
    assert shares(served) == pytest.approx(shares(run.predictor(request)), abs=1e-4)


def test_a_model_at_chance_is_warned_of(language_model, cli, tmp_path):
    warnings.simplefilter("always")
    asked = [{"type": "choice", "criteria": list("wxyz"), "label": label} for label in "wxyz" * 10]
    path = write("in.jsonl", [{"state": "s", "questions": {"q": each}} for each in asked])
    said = cli("evaluate", language_model, path, "--option-layout", "letters").err
    assert "no better than chance" in said and "likelihood layout" in said
    own = [
        {"state": "s", "questions": {"q": {"type": "noul", "instructions": f"Is it {n}?", "label": True}}}
        for n in range(8)
    ]
    said = cli(
        "train",
        write("own.jsonl", own),
        "--backbone",
        save_backbone("bert", tmp_path / "b"),
        "-o",
        "m",
        "--max-steps",
        1,
    ).err
    assert "a language model as the backbone, such as HuggingFaceTB" in said


def test_an_adapter_on_letters_is_saved_merged(language_model, tmp_path):
    settings = {"option_layout": "letters", "lora_rank": 2, "max_steps": 2, "learning_rate": 1e-2}
    run = processors.train({"train": FEW["train"]}, language_model, tmp_path, **settings)
    untrained = Predictor.from_pretrained(language_model, option_layout="letters")
    assert shares(run.predictor(FEW["test"][0])) != pytest.approx(shares(untrained(FEW["test"][0])), abs=1e-3)
    assert not (tmp_path / "adapter_config.json").exists()
