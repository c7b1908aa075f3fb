"""A language model reads the tokens of the whole text, whatever its tokenizer and however it was published."""

import random

import pytest
import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

import processors
from processors import JevCollator, JevProcessor, Predictor

from ..support.oracle import assert_close, encode, logits_of
from ..support.records import make_records
from ..support.zoo import ZOO, make_language_model

pytestmark = pytest.mark.filterwarnings("ignore::jev_dataset.JevWarning")
WORDS = ["red", "blue", "door", "a", "is", "Yes", "No", "Hello", "1", "é", ".", "!", '"', ":", " ", "\n", "A", "B"]
QWEN = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
TEMPLATES = {
    "special": "<s>[INST]{{ messages[0].content }}[/INST]",
    "plain": "<s>[ASK]{{ messages[0].content }}[END]",
    "line": "<s>user\n{{ messages[0].content }}</s>\n",
}


def text(draws, most=6):
    return "".join(draws.choice(["", " "]) + word for word in draws.choices(WORDS, k=draws.randint(1, most)))


def make_tokenizer(kind, template=None):
    """A tokenizer that has learnt prompts like the test's, so that its tokens span whatever its kind allows."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = {
        "byte-level": pre_tokenizers.ByteLevel(add_prefix_space=False),
        "qwen": pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(QWEN), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        ),
        "sentencepiece": pre_tokenizers.Sequence(
            [pre_tokenizers.Metaspace(prepend_scheme="first"), pre_tokenizers.Split("\n", "isolated")]
        ),
        "across words": pre_tokenizers.Split("\n", "isolated"),
    }[kind]
    draws = random.Random(0)
    texts = [f"[ASK]{text(draws)}.\n\nQuestion: {text(draws)}\nAnswer: {text(draws, 2)}" for _ in range(400)]
    alphabet = [*pre_tokenizers.ByteLevel.alphabet(), " ", "\n"]
    special = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    trainer = trainers.BpeTrainer(
        vocab_size=420, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "chat_template": TEMPLATES.get(template)}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **tokens)


def choices(count):
    draws = random.Random(1)
    for _ in range(count):
        options = list({text(draws, 3).strip() + " door": None for _ in range(3)})
        question = {"type": "choice", "instructions": f"Is {text(draws)}?", "criteria": options}
        yield {"state": text(draws, 9), "questions": {"q": question}}


def batch_of(processor, record):
    return {name: values[0] for name, values in JevCollator(processor)(list(encode(processor, [record]))).items()}


@pytest.mark.parametrize("kind", ["byte-level", "qwen", "sentencepiece", "across words"])
def test_likelihood_scores_the_whole_texts_tokens(kind):
    tokenizer = make_tokenizer(kind)
    processor = JevProcessor(tokenizer, option_layout="likelihood")
    spanned = 0
    for record in choices(30):
        question = record["questions"]["q"]
        prompt = f"{record['state']}\n\nQuestion: {question['instructions']}\nAnswer:"
        batch = batch_of(processor, record)
        shared = batch["input_ids"][: int((batch["next_ids"] >= 0).nonzero()[0]) + 1].tolist()
        for option, end in zip(question["criteria"], (batch["option_index"] >= 0).nonzero()[:, 0], strict=True):
            scored = batch["next_ids"][batch["part_start"][end] : end + 1].tolist()
            assert shared + scored == tokenizer.encode(f"{prompt} {option}")
        assert shared == tokenizer.encode(prompt)[: len(shared)]
        spanned += shared != tokenizer.encode(prompt)
    assert bool(spanned) == (kind == "across words")


def test_a_cut_state_still_ends_in_its_blank_line():
    tokenizer = make_tokenizer("qwen")
    record = {**next(choices(1)), "state": "red door " * 40 + "is blue."}
    ids = batch_of(JevProcessor(tokenizer, max_state=9, option_layout="likelihood"), record)["input_ids"]
    assert "".join(tokenizer.convert_ids_to_tokens(ids[8:11])).startswith(".ĊĊQuestion")


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("kind", ["byte-level", "qwen", "sentencepiece"])
def test_letters_read_the_whole_texts_tokens(kind, template):
    tokenizer = make_tokenizer(kind, template)
    processor = JevProcessor(tokenizer, option_layout="letters")
    processor.layout._answers = [[[9]] * 26] * 3  # this test is of the prompt, for which no letter need be one token
    for record in choices(30):
        question = record["questions"]["q"]
        lines = [f"{letter}. {option}" for letter, option in zip("ABC", question["criteria"])]
        last = processor.prompt.last_line("choice", len(lines))
        content = "\n".join([record["state"], "", question["instructions"], *lines, last])
        whole = tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
        assert batch_of(processor, record)["input_ids"].tolist() == tokenizer.encode(whole)


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**ZOO["llama"][0], "vocab_size": 720}
MULTIMODAL = {
    "llava": {"text_config": {**TEXT, "model_type": "llama"}, "vision_config": {**VISION, "image_size": 28}},
    "mistral3": {"text_config": {**TEXT, "model_type": "mistral"}, "vision_config": {**VISION, "head_dim": 8}},
    "qwen2_5_vl": {
        "text_config": {**TEXT, "rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 2]}},
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 32,
        },
    },
}


@pytest.mark.parametrize("name", MULTIMODAL)
def test_the_language_model_within_a_multimodal_checkpoint_answers(name, tmp_path):
    torch.manual_seed(0)
    whole = AutoModelForImageTextToText.from_config(AutoConfig.for_model(name, **MULTIMODAL[name])).eval()
    tokenizer = make_language_model("llama")[1]
    for part in (whole, tokenizer):
        part.save_pretrained(tmp_path / "backbone")
    record = {"state": "It is late.", "questions": {"q": {"type": "noul", "instructions": "Late?"}}}
    predictor = Predictor.from_pretrained(tmp_path / "backbone", option_layout="likelihood", debias=False)
    prompt = "It is late.\n\nQuestion: Late?\nAnswer:"
    wanted = []
    for word in (" No", " Yes"):
        ids = torch.tensor(tokenizer.encode(prompt + word))
        log_probs = whole(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])
        scored = log_probs[len(tokenizer.encode(prompt)) - 1 :]
        wanted.append(scored.sum() / len(scored) ** 0.5)
    assert_close(logits_of(predictor.model, predictor.processor, [record]), torch.stack(wanted))
    run = processors.train(make_records(6), tmp_path / "backbone", tmp_path / "out", max_steps=1)
    assert run.predictor.processor.option_layout == "likelihood" and run.record["steps"] == 1
