"""A letters model as a GGUF file, against llama.cpp's own server where its binding is installed."""

import json
import shutil
from datetime import datetime
from importlib.util import find_spec

import pytest

import processors
from jev_dataset.example import example_records
from processors import JevProcessor, PackedDecisionModel, Predictor, UnsupportedBackbone
from processors.artifacts.policy import Policy

from ..support.processes import python
from ..support.records import FIXTURES, flat

gguf = pytest.importorskip("gguf")
pytestmark = pytest.mark.filterwarnings("ignore::jev_dataset.JevWarning")
QUESTIONS = {
    "team": {
        "type": "choice",
        "instructions": "Which team?",
        "criteria": {"post": None, "bank": "Money é", "x": {"a": 1}},
    },
    "angry": {"type": "noul", "instructions": "Is the customer angry?"},
    "late": {"type": "noul", "instructions": "", "criteria": {"false": "On time"}},
    "urgency": {"type": "score", "instructions": ["How", "urgent"], "criteria": ["low", "", "high"]},
}
STATES = [
    "My parcel is late.",
    ' A "quote" \\ {{ 1 }}\n',
    {"body": "Café", "items": [1, 1.0, 0.0, -0.0001, 2**62, 1234567.891, None, True, {}, []]},
]


def convert(folder, path):
    """Write the tiny Llama as llama.cpp's converter would, which refuses a tokenizer that it does not know."""
    predictor = Predictor.from_pretrained(folder, option_layout="letters")
    model, config = predictor.model.backbone, predictor.model.backbone.config
    spec = json.loads(predictor.processor.tokenizer.backend_tokenizer.to_str())["model"]
    tokens = sorted(spec["vocab"], key=spec["vocab"].get)
    tokens += [f"[PAD{number}]" for number in range(len(tokens), config.vocab_size)]
    writer = gguf.GGUFWriter(path, "llama")
    for name, value in {
        "context_length": 2048,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "qwen2",
        "token_list": tokens,
        "token_types": [3] * 3 + [1] * (len(tokens) - 3),
        "token_merges": [" ".join(merge) for merge in spec["merges"]],
        "bos_token_id": 0,
        "eos_token_id": 2,
    }.items():
        getattr(writer, f"add_{name}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and transformers halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, [".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module")
def letters(language_model, tmp_path_factory):
    """A new letters model's folder, and its converted weights."""
    folder = tmp_path_factory.mktemp("letters")
    processor = JevProcessor.from_backbone(language_model, option_layout="letters")
    predictor = Predictor(PackedDecisionModel.from_backbone(language_model, processor), processor)
    predictor.policy = Policy({"choice": 0.7, "noul": 2.0})
    predictor.save_pretrained(folder / "model")
    return folder / "model", convert(folder / "model", folder / "converted.gguf")


def shares(answers):
    return flat({name: answer.get("probabilities") or answer["noul"] for name, answer in answers.items()})


# The server runs in a process of its own, which ends without waiting for its threads.
LLAMA = """
import json, os, pathlib, sys, xllamacpp
params = xllamacpp.CommonParams()
params.model.path = "decider.gguf"
params.hostnames = ["127.0.0.1"]
params.n_ctx = 512
params.cpuparams.n_threads = params.cpuparams_batch.n_threads = 1
server = xllamacpp.Server(params)
pathlib.Path("replies.json").write_text(json.dumps(list(map(server.handle_systemone, json.loads(sys.argv[1])))))
os._exit(0)
"""


@pytest.mark.skipif(not find_spec("xllamacpp"), reason="llama.cpp's binding is not installed")
def test_llama_cpp_gives_our_probabilities(letters, cli, tmp_path):
    assert "no needs_review" in " ".join(cli("export", letters[0], "-o", "once.gguf", "--gguf", letters[1]).out.split())
    processors.export(letters[0], "decider.gguf", gguf="once.gguf")
    wide = {"q": {"type": "choice", "instructions": "", "criteria": dict.fromkeys(map(str, range(27)))}}
    refused = {
        "the control token </s>": ("a</s>", QUESTIONS),
        "26 options": ("a", wide),
        "Exception: a number has": ([1 / 3], QUESTIONS),
        "Exception: a number is too small": ([5e-5], QUESTIONS),
        "Exception: a number is too large": ([1e16], QUESTIONS),
        "Exception: a number is too l": ([2**63], QUESTIONS),
    }
    requests = [{"state": state, "questions": QUESTIONS} for state in STATES]
    python(
        "-c", LLAMA, json.dumps(requests + [{"state": state, "questions": asked} for state, asked in refused.values()])
    )
    replies = json.loads((tmp_path / "replies.json").read_text())
    for ours, theirs in zip(Predictor.from_pretrained(letters[0])(requests), replies):
        assert shares(theirs["answers"]) == pytest.approx(shares(ours["answers"]), abs=5e-3)
    for words, reply in zip(refused, replies[len(requests) :], strict=True):
        assert words in reply["error"]["message"]


def test_a_new_model_has_a_and_b_and_any_other_keeps_its_labels(letters, language_model, tmp_path):
    assert json.loads((letters[0] / "decision.json").read_text())["labels"] == {"noul": ["A", "B"]}
    stored = FIXTURES / "v3" / "letters"
    untrained = Predictor.from_pretrained(language_model, option_layout="letters")
    untrained.save_pretrained(tmp_path / "saved")
    for model in (stored, tmp_path / "saved"):
        assert JevProcessor.from_backbone(model, option_layout="letters").prompt.labels_of("noul") == ["Yes", "No"]
        with pytest.raises(UnsupportedBackbone, match="answers a noul with.*Yes"):
            processors.export(model, tmp_path / "out.gguf", gguf=letters[1])


def test_what_would_answer_otherwise_is_refused(letters, classifier, language_model, tmp_path):
    model, converted = letters
    output = tmp_path / "out" / "decider.gguf"
    weighted = Predictor.from_pretrained(model)
    weighted.policy = Policy(offsets={"key": {"post": 1.0}})
    levels = {"type": "score", "instructions": "How many?", "criteria": list(range(11)), "label": 3}
    records = [{"state": record["state"], "questions": {"count": levels}} for record in example_records()["train"][:4]]
    run = processors.train(records, language_model, tmp_path / "wide", option_layout="letters", max_steps=2)
    for given, words in [
        (classifier, "entailment layout cannot"),
        (weighted, "class_weight"),
        (run.predictor, "10 levels"),
    ]:
        with pytest.raises(UnsupportedBackbone, match=words):
            processors.export(given, output, gguf=converted)
    other = convert(run.output_dir, tmp_path / "other.gguf")
    (tmp_path / "half.gguf").write_bytes(converted.read_bytes()[:40000])
    for options, words in [
        ({"gguf": other}, "other weights"),
        ({"gguf": model / "config.json"}, "not a whole GGUF"),
        ({"gguf": tmp_path / "half.gguf"}, "not a whole GGUF"),
        ({"gguf": converted, "int8": True}, "for ONNX"),
        ({}, "convert_hf_to_gguf"),
    ]:
        with pytest.raises(ValueError, match=words):
            processors.export(model, output, **options)
    with pytest.raises(ValueError, match="also an input"):
        processors.export(model, converted, gguf=converted)
    with pytest.raises(ValueError, match="must end in .gguf"):
        processors.export(model, model / "model.safetensors", gguf=converted)
    with pytest.raises(ValueError, match="train it first"):
        processors.export(language_model, output, gguf=converted)
    weighted.policy = Policy()
    weighted.model.backbone.get_output_embeddings().weight.data += 1
    with pytest.raises(ValueError, match="other weights"):
        processors.export(weighted, output, gguf=converted)
    assert not output.parent.exists()


def test_a_template_keeps_the_date_that_the_model_learnt(language_model, tmp_path, monkeypatch):
    folder = shutil.copytree(language_model, tmp_path / "dated")
    (folder / "chat_template.jinja").write_text("{{ strftime_now('%d %b %Y') }}\n{{ messages[0].content }}\n")
    today = JevProcessor.from_backbone(folder, option_layout="letters")
    today.save_pretrained(tmp_path / "saved")

    class Later(datetime):
        now = classmethod(lambda cls: cls(2100, 1, 1))

    monkeypatch.setattr("processors.methods.letters.layout.datetime", Later)
    assert JevProcessor.from_pretrained(tmp_path / "saved").layout.frame == today.layout.frame
    assert JevProcessor.from_backbone(folder, option_layout="letters").layout.frame != today.layout.frame
