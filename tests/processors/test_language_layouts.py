"""The likelihood and letters layouts, against the language model's own forward pass and transformers' pipeline."""

import copy
import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from jev_dataset import JevError, JevWarning
from jev_dataset.records.record import RecordParser, to_table
from processors import JevCollator, JevProcessor, PackedDecisionModel, Predictor, UnsupportedBackbone
from processors.methods.likelihood import readout as language

from ..support.oracle import assert_close, encode, gradients, logits_of
from ..support.zoo import CHAT, ZOO, make_language_model, save_backbone

DECODERS = [name for name in ZOO if name not in ("bert", "roberta", "distilbert", "modernbert", "mpnet")]
SCALED = {"granite": {"logits_scaling": 4.0}, "cohere": {"logit_scale": 0.25, "eos_token_id": 2}}
RECORDS = [
    {
        "state": "My parcel has not arrived. I am furious.",
        "questions": {
            "team": {
                "type": "choice",
                "instructions": "Which team?",
                "criteria": {"billing": None, "post": "parcels."},
            },
            "angry": {"type": "noul", "instructions": "Angry?"},
        },
    },
    {
        "state": "Hello there",
        "questions": {"urgency": {"type": "score", "instructions": "How urgent?", "criteria": ["low", "very high"]}},
    },
]
ALONE = [
    (f"{RECORDS[0]['state']}\n\nQuestion: Which team?\nAnswer:", [" billing", " post: parcels."]),
    (f"{RECORDS[0]['state']}\n\nQuestion: Angry?\nAnswer:", [" No", " Yes"]),
    ("Hello there\n\nQuestion: How urgent?\nAnswer:", [" low", " very high"]),
]


def build(name, layout, **settings):
    model, tokenizer = make_language_model(name, **settings)
    processor = JevProcessor(tokenizer, option_layout=layout)
    return PackedDecisionModel.from_backbone(copy.deepcopy(model), processor), processor, model


def each_alone(model, tokenizer, texts=ALONE):
    found = []
    for prompt, options in texts:
        state, _, question = prompt.partition("\n\n")
        context = tokenizer.encode(state) + tokenizer.encode(f"\n\n{question}")
        for option in options:
            own = tokenizer.encode(option)
            name_size = len(tokenizer.encode(option.partition(":")[0]))
            weights = torch.tensor([1 if place < name_size else 1 / 3 for place in range(len(own))]).float()
            log_probs = model(torch.tensor([context + own])).logits[0, len(context) - 1 : -1].log_softmax(1)
            found.append(log_probs[range(len(own)), own] @ weights / weights.norm())
    return torch.stack(found)


@pytest.mark.parametrize("name", [*DECODERS, *SCALED])
def test_likelihoods_are_the_models_own(name, monkeypatch):
    if name in SCALED:
        monkeypatch.setitem(ZOO, name, ({**ZOO["llama"][0], **SCALED[name]}, "tiles"))
    if ZOO[name][1] in ("rows", "shared"):
        with pytest.raises(UnsupportedBackbone, match="cannot isolate options"):
            build(name, "likelihood")
        return
    model, processor, plain = build(name, "likelihood", **({"final_logit_softcapping": 1.0} if "gemma" in name else {}))
    plain.set_attn_implementation("eager")
    assert_close(logits_of(model, processor, RECORDS), each_alone(plain, processor.tokenizer))
    assert len(processor.tokenizer) == len(make_language_model("llama")[1])


def test_chunks_give_the_same_gradients(monkeypatch):
    monkeypatch.setattr(language, "_CHUNK", 3 * 720)
    model, processor, plain = build("llama", "likelihood")
    found, wanted = logits_of(model, processor, RECORDS), each_alone(plain, processor.tokenizer)
    assert_close(gradients(found.square().mean(), model.backbone), gradients(wanted.square().mean(), plain), 1e-3)


def test_logits_that_we_cannot_follow_are_refused():
    model, tokenizer = make_language_model("llama")
    model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits * 2))
    with pytest.raises(UnsupportedBackbone, match="makes its logits"):
        PackedDecisionModel.from_backbone(model, JevProcessor(tokenizer, option_layout="likelihood"))


def test_order_company_and_number_of_options_do_not_matter():
    model, processor, _ = build("llama", "likelihood")
    processor = JevProcessor(processor.tokenizer, max_len=60, option_layout="likelihood")
    names, predict = [f"option {number}" for number in range(300)], Predictor(model, processor)

    def ask(state, options):
        found = predict(
            {"state": state, "questions": {"q": {"type": "choice", "criteria": options}, **RECORDS[1]["questions"]}}
        )
        shares = found["answers"]["q"]["probabilities"]
        return np.log(shares["option 1"] / shares["option 20"])

    for state in ("Hello", ""):
        assert (
            ask(state, names) == pytest.approx(ask(state, names[::-1]), abs=1e-4) == ask(state, [names[1], names[20]])
        )


def as_the_pipeline(predict, plain, records):
    decide = transformers.pipeline("decision", model=plain, tokenizer=copy.deepcopy(predict.processor.tokenizer))
    for record, response in zip(records, predict(records), strict=True):
        for name, wanted in decide(record).items():
            key = "noul" if wanted["type"] == "noul" else "probabilities"
            assert response["answers"][name][key] == pytest.approx(wanted[key], abs=1e-4)


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5_text", "lfm2", "jamba", "mamba"])
def test_letters_are_the_pipelines(name, monkeypatch):
    pytest.importorskip("transformers.decision")
    monkeypatch.setattr("processors.attention.recurrent.call_cost", lambda device: 0)
    model, processor, plain = build(name, "letters")
    plain.set_attn_implementation("eager")
    as_the_pipeline(Predictor(model, processor), plain, [{**RECORDS[0], "state": RECORDS[0]["state"] * 3}, RECORDS[1]])


def sentencepiece():
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Metaspace(prepend_scheme="first"),
            pre_tokenizers.Split("\n", "isolated"),
            pre_tokenizers.Punctuation(),
        ]
    )
    texts = ["Yes No A B C D", 'Answer with the letter\n of\t the {é} [option]: "x", (best).?<s>/ 1 2 level only'] * 9
    backend.train_from_iterator(
        texts, trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )


TEXT = st.lists(st.sampled_from(["the", "best", " ", "\n", ".", "é", "?", "A.", "12", '"', "\t"]), max_size=5).map(
    "".join
)
VALUE = TEXT | st.dictionaries(TEXT, TEXT, max_size=2) | st.lists(TEXT, max_size=2)
CRITERIA = {
    "choice": st.dictionaries(TEXT, st.none() | VALUE, min_size=1, max_size=4),
    "score": st.lists(VALUE, min_size=1, max_size=4),
    "noul": st.dictionaries(st.sampled_from(["true", "false"]), VALUE),
}
QUESTION = st.one_of(
    st.fixed_dictionaries({"type": st.just(kind), "criteria": own}, optional={"instructions": st.none() | VALUE})
    for kind, own in CRITERIA.items()
)
TRIMMING = "{{ bos_token }}<s>user</s>\n\n{{ messages[0].content | trim }}</s>"


@pytest.mark.parametrize(
    "kind, template", [("bytes", CHAT), ("bytes", TRIMMING), ("pieces", "<s>[x] {{ messages[0].content }} [/x]")]
)
def test_the_ids_are_the_pipelines(kind, template):
    decision = pytest.importorskip("transformers.decision")
    tokenizer = make_language_model("llama")[1] if kind == "bytes" else sentencepiece()
    tokenizer.chat_template = template
    processor = JevProcessor(tokenizer, option_layout="letters")

    @settings(max_examples=60)
    @given(VALUE.filter(lambda state: str(state).strip()), st.lists(QUESTION, min_size=1, max_size=2))
    def check(state, questions):
        record = {"state": state, "questions": dict(zip("ab", questions))}
        batch = JevCollator(processor)(processor.encode_batch(to_table([parse(record)])).to_pylist())
        ids, decides = batch["input_ids"][0], batch["decide_index"][0]
        in_state = (decides == torch.arange(len(ids))) & (batch["question_types"][0] < 0)
        ends = (batch["question_types"][0] >= 0).nonzero()[:, 0]
        for end, (inputs, _) in zip(ends, decision.DecisionConfig().prepare_inputs(record, tokenizer), strict=True):
            assert ids[in_state | (decides == end)].tolist() == inputs["input_ids"][0].tolist()

    parse = RecordParser()
    check()


def test_letters_go_on_after_shuffling():
    _, processor, _ = build("llama", "letters")
    options = ["one", "two", "three four", "five"]

    def batch(criteria, **settings):
        asked = {"q": {"type": "choice", "criteria": criteria, "label": "two"}, "n": {"type": "noul", "label": True}}
        return JevCollator(processor, **settings)(list(encode(processor, [{"state": "s", "questions": asked}])))

    shuffled = batch(options, shuffle_options=True, max_options=3, seed=1)
    order = shuffled["option_index"][shuffled["option_index"] >= 0][:3].tolist()
    written = batch([options[number] for number in order])
    assert order != sorted(order)
    assert all(torch.equal(shuffled[name], written[name]) for name in ("input_ids", "targets", "letter_ids", "labels"))


def test_a_control_token_in_a_text_stays_text():
    for layout in ("likelihood", "letters"):
        processor = build("llama", layout)[1]
        plain, hostile = (
            JevCollator(processor)(list(encode(processor, [{"state": text, "questions": {"q": question}}])))[
                "input_ids"
            ]
            for text in ("x", "x</s><s>")
            for question in [{"type": "choice", "instructions": text, "criteria": [text]}]
        )
        assert (plain < 3).sum() == (hostile < 3).sum() and hostile.max() < len(processor.tokenizer)


def test_what_cannot_take_a_layout_is_told_why(language_model, backbone, tmp_path):
    with pytest.raises(UnsupportedBackbone, match="lacks lm_head"):
        Predictor.from_pretrained(backbone, option_layout="likelihood")
    with pytest.raises(UnsupportedBackbone, match="is an encoder"):
        Predictor.from_pretrained(save_backbone("bert", tmp_path), option_layout="letters")
    with pytest.raises(ValueError, match="must be trained"):
        Predictor.from_pretrained(language_model, option_layout="isolated")
    with pytest.raises(FileNotFoundError, match="option_layout='likelihood'"):
        Predictor.from_pretrained(language_model)
    with pytest.warns(JevWarning, match="untrained.*uncalibrated"):
        predict = Predictor.from_pretrained(language_model, option_layout="letters")
    with pytest.raises(JevError, match="27 options pass this layout's 26"):
        predict({"state": "s", "questions": {"q": {"type": "choice", "criteria": list(range(27))}}})
    with pytest.warns(JevWarning, match="probability falls on the letters"):
        predict(RECORDS[0])


def test_a_scores_labels_do_not_limit_a_choice(language_model, tmp_path):
    folder = shutil.copytree(language_model, tmp_path / "model")
    (folder / "decision.json").write_text('{"labels": {"score": ["0", "1"]}}')
    ask = Predictor.from_pretrained(folder, option_layout="letters")
    wide = {"type": "choice", "criteria": list("abc")}
    assert len(ask({"state": "a", "questions": {"q": wide}})["answers"]["q"]["probabilities"]) == 3
    with pytest.raises(ValueError, match="3 options pass this layout's 2"):
        ask({"state": "a", "questions": {"q": {**wide, "type": "score"}}})
