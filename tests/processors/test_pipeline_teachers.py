"""Models that only transformers' `pipeline("decision")` can ask teach with that pipeline's probabilities."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import processors
from jev_dataset.example import example_records
from processors import Predictor, UnsupportedBackbone
from processors.methods.likelihood import readout

from ..support.records import flat, read
from ..support.zoo import make_language_model, save_language_model

pytest.importorskip("transformers.decision")
pytestmark = pytest.mark.filterwarnings("ignore::jev_dataset.JevWarning")
RECORDS = example_records()["train"][:3]
TEMPLATE = "{{ state }} {{ question.instructions }} {{ question.options | join(' or ') }}:<|mark|>"


def stock(folder, loads_by_name=True):
    if loads_by_name:
        return transformers.pipeline("decision", str(folder))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return transformers.pipeline("decision", model, tokenizer=str(folder))


def own_template(folder, name="llama"):
    save_language_model(name, folder)
    (folder / "decision_template.jinja").write_text(TEMPLATE)
    return stock(folder, name == "llama")


def own_template_on_qwen(folder):
    """By its name alone, the pipeline would build billions of random parameters for it."""
    return own_template(folder, "qwen2")


def adapter_and_false_first(folder):
    base = transformers.AutoModelForCausalLM.from_pretrained(save_language_model("llama", folder))
    peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False)).save_pretrained(folder / "lora")
    settings = {"adapter": "lora", "noul_options": ["false", "true"], "temperature": {"choice": 2}}
    (folder / "decision.json").write_text(json.dumps(settings))
    return stock(folder)


def adapter_alone(folder):
    base = transformers.AutoModelForCausalLM.from_pretrained(save_language_model("llama", folder.with_name("base")))
    settings = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
    peft.get_peft_model(base, settings).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(base.name_or_path).save_pretrained(folder)
    return stock(folder)


def adapter_of_a_base_with_a_prompt(folder):
    base = own_template(folder.with_name("base")).model
    settings = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
    peft.get_peft_model(base, settings).save_pretrained(folder)
    return stock(folder)


def own_readout(folder):
    save_language_model("qwen2", folder)
    save_file({"weight": torch.randn(4, 32)}, folder / "readout.safetensors", {"format": "pt"})
    (folder / "decision_config.json").write_text(json.dumps({"codes": list("ABCD"), "temperature": 3.0}))
    return stock(folder)


def own_head_and_adapter(folder):
    base = transformers.AutoModelForCausalLM.from_pretrained(save_language_model("qwen2", folder))
    peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False)).save_pretrained(folder / "adapter")
    save_file({"proj.weight": torch.randn(10, 32), "proj.bias": torch.randn(10)}, folder / "head.safetensors")
    ranges = {"noul": [0, 2], "score": [2, 6], "choice": [6, 10]}
    slots = {"num_slots": 10, "verbalizers": list("NY0123ABCD"), "ranges": ranges}
    (folder / "judge_config.json").write_text(json.dumps({"slots": slots}))
    (folder / "calibration.json").write_text(json.dumps({"per_kind": {"noul": 2.0}}))
    return stock(folder)


def reads_images(folder):
    pytest.importorskip("PIL")
    text, tokenizer = make_language_model("llama")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlavaConfig(vision_config=vision, text_config=text.config)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    template = "<s>{{ messages[0].content[0].text }}</s>"
    transformers.LlavaProcessor(transformers.CLIPImageProcessor(), tokenizer, chat_template=template).save_pretrained(
        folder
    )
    return stock(folder)


def saved_by_transformers(folder):
    own_readout(folder.with_name("first")).save_pretrained(folder)
    return stock(folder)


@pytest.mark.parametrize(
    "make",
    [
        own_template,
        own_template_on_qwen,
        adapter_and_false_first,
        adapter_alone,
        adapter_of_a_base_with_a_prompt,
        own_readout,
        own_head_and_adapter,
        reads_images,
        saved_by_transformers,
    ],
)
def test_it_teaches_with_the_pipelines_probabilities(make, tmp_path):
    pipeline = make(folder := tmp_path / "model")
    processors.label(folder, RECORDS, tmp_path / "out.jsonl")
    for record, taught in zip(RECORDS, read(tmp_path / "out.jsonl"), strict=True):
        asked = {name: {key: each[key] for key in each if key != "label"} for name, each in record["questions"].items()}
        team, angry, urgency = pipeline({"state": record["state"], "questions": asked}).values()
        wanted = [team["probabilities"], angry["noul"], list(urgency["probabilities"].values())]
        assert flat([each["teacher"] for each in taught["questions"].values()]) == pytest.approx(flat(wanted), abs=1e-5)


def test_it_is_evaluated_and_compared_but_has_no_layout(classifier, tmp_path):
    own_template(folder := tmp_path / "model")
    alone = processors.evaluate(folder, RECORDS, resamples=0)
    compared = processors.evaluate(classifier, RECORDS, compare=folder, resamples=0)
    assert compared.difference.values["nll"] == pytest.approx(compared.nll - alone.nll)
    wide = {"state": "a", "questions": {"q": {"type": "choice", "criteria": list(map(str, range(27)))}}}
    long = {**RECORDS[0], "state": "a b " * 3000}
    assert processors.label(folder, [wide, long, *RECORDS], tmp_path / "out.jsonl").failed == 2
    with pytest.raises(ValueError, match="takes no.*max_state"):
        processors.evaluate(folder, RECORDS, max_state=9)
    for use in (Predictor.from_pretrained, lambda name: processors.evaluate(name, RECORDS, option_layout="letters")):
        with pytest.raises(UnsupportedBackbone, match="decision_template.jinja.*through transformers' pipeline"):
            use(folder)


def test_a_head_without_its_weights_is_refused(tmp_path):
    own_readout(tmp_path)
    (tmp_path / "readout.safetensors").unlink()
    with pytest.raises(UnsupportedBackbone, match="not whole"):
        processors.evaluate(tmp_path, RECORDS)


@pytest.mark.parametrize("file", ["model/adapter_model.safetensors", "base/model.safetensors"])
def test_an_adapter_and_its_base_must_be_whole(file, tmp_path):
    adapter_alone(tmp_path / "model")
    weights = load_file(tmp_path / file)
    del weights[next(name for name in weights if "q_proj" in name)]
    save_file(weights, tmp_path / file, {"format": "pt"})
    with pytest.raises(UnsupportedBackbone, match="not whole"):
        processors.evaluate(tmp_path / "model", RECORDS)


def test_no_pickle_is_read(tmp_path):
    adapter_alone(model := tmp_path / "model")
    (model / "adapter_model.safetensors").rename(model / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match="adapter_model.safetensors"):
        processors.evaluate(model, RECORDS)
    config = tmp_path / "base" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"transformers_weights": "adapter_model.bin"}))
    for folder in (model, config.parent):
        with pytest.raises(UnsupportedBackbone, match="no pickle"):
            processors.evaluate(folder, RECORDS)


def test_numbers_are_asked_as_texts(tmp_path):
    own_head_and_adapter(tmp_path)
    asked = [(42, [1, 2]), ("42", ["1", "2"])]
    records = [{"state": state, "questions": {"q": {"type": "score", "criteria": levels}}} for state, levels in asked]
    numbers, texts = processors.label(tmp_path, records)["questions"]
    assert numbers[0]["teacher"] and numbers[0]["teacher"] == texts[0]["teacher"]


def test_a_chat_model_whose_logits_no_layout_follows_still_teaches(tmp_path, monkeypatch):
    folder = save_language_model("gemma2", tmp_path, final_logit_softcapping=0.5)
    wanted = processors.evaluate(folder, RECORDS, option_layout="letters", resamples=0).nll
    monkeypatch.setattr(readout, "_CAPS", ())
    assert processors.evaluate(folder, RECORDS, resamples=0).nll == pytest.approx(wanted, abs=1e-4)


OWN_PIPELINE = """
from transformers import DecisionPipeline


class Certain(DecisionPipeline):
    def postprocess(self, outputs):
        return {name: {"type": "noul", "noul": 0.875} for name in super().postprocess(outputs)}
"""


def test_a_models_own_pipeline_runs_only_when_asked(tmp_path):
    save_language_model(
        "llama", tmp_path, custom_pipelines={"decision": {"impl": "own.Certain", "pt": ["AutoModelForCausalLM"]}}
    )
    (tmp_path / "own.py").write_text(OWN_PIPELINE)
    records = [{"state": "a", "questions": {"q": {"type": "noul", "instructions": "Late?"}}}]
    with pytest.raises(ValueError, match="trust_remote_code"):
        processors.label(tmp_path, records, tmp_path / "out.jsonl")
    processors.label(tmp_path, records, tmp_path / "out.jsonl", trust_remote_code=True, local_files_only=True)
    assert read(tmp_path / "out.jsonl")[0]["questions"]["q"]["teacher"] == 0.875
