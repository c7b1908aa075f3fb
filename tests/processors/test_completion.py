import json
import random

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq, LlamaConfig, Trainer, TrainingArguments

from jev_dataset import JevError, JevWarning
from processors import ByteTokenizer, CompletionProcessor, TokenStats

from ..support.records import FIXTURES, reference
from ..support.zoo import ZOO

PAIRS = Dataset.from_dict({"context": ["name[Café] <s>", "", "x"], "completion": ["A café.", "Hello", "y"]})


def test_equal_to_the_references_stored_output():
    array, stats = CompletionProcessor(max_len=8).encode([5, 6, 7], [8, 9])
    assert {"array": array.tolist(), "stats": stats} == json.loads((FIXTURES / "reference.json").read_text())[
        "completion"
    ]


def test_equal_to_the_reference():
    rng, theirs = random.Random(0), reference("nlg_token_generator").NLGTokenGenerator(12)
    for _ in range(200):
        pair = [rng.choices(range(9), k=rng.randint(*span)) for span in ((2, 7), (1, 6))]
        (array, stats), (wanted, counts) = CompletionProcessor(max_len=12).encode(*pair), theirs.encode(pair)
        assert (array.tolist(), array.dtype, stats) == (wanted.tolist(), "int64", counts)


def test_short_and_empty_contexts():
    assert CompletionProcessor(max_len=3).encode([5], [6, 7])[0].tolist() == [[[5, 6, 0], [1, 1, 0], [6, 7, 0]]]
    assert CompletionProcessor(ByteTokenizer(), 2, add_eos=True).encode("", "a")[0].tolist() == [
        [[257, 97], [1, 1], [97, 258]]
    ]
    for pair, words in (
        (([], [1]), "empty context"),
        (([1], []), "empty completion"),
        (("a", "b"), "needs a tokenizer"),
        (([1.5], [1]), "token ids"),
    ):
        with pytest.raises(JevError, match=words):
            CompletionProcessor().encode(*pair)


def test_overflow_is_discarded_or_cut_and_counted():
    array, stats = CompletionProcessor(max_len=3).encode([1, 2, 3], [4, 5])
    assert (array.shape, stats.discarded, stats.successful) == ((0, 3, 3), 1, 0)
    cutting = CompletionProcessor(max_len=3, on_overflow="cut")
    for completion, labels, lost in (([4, 5], [3, 4, 5], 1), ([4, 5, 6, 7], [4, 5, 6], 3)):
        array, stats = cutting.encode([1, 2, 3], completion)
        assert (array[0, 2].tolist(), stats.cut_tokens) == (labels, lost)


@pytest.mark.parametrize("options", [{}, {"batch_size": 1}, {"batch_size": 2, "num_proc": 2}])
def test_statistics_add_up_across_batches_processes_and_the_cache(options, tmp_path):
    texts = ["é" * size for size in (9, 1, 9, 9, 2, 9)]
    Dataset.from_dict({"context": texts, "completion": ["ab"] * 6}).save_to_disk(tmp_path)
    processor = CompletionProcessor(ByteTokenizer(), 8, layout="stacked")
    wanted = sum((processor.encode(text, "ab")[1] for text in texts), TokenStats())
    assert (wanted.raw_chars_count, wanted.raw_bytes_count) == (51, 90)
    for _ in range(2):
        with pytest.warns(JevWarning, match="records discarded: 4"):
            encoded = processor.encode_dataset(Dataset.load_from_disk(tmp_path), **options)
        assert (len(encoded), TokenStats.of(encoded)) == (2, wanted)


def test_both_layouts_give_one_loss_and_the_stock_trainer_lowers_it(tmp_path):
    torch.manual_seed(0)
    tokenizer, model = ByteTokenizer(), AutoModelForCausalLM.from_config(LlamaConfig(**ZOO["llama"][0]))
    stacked, rows = (
        PAIRS.map(CompletionProcessor(tokenizer, 32, layout=layout), batched=True, remove_columns=PAIRS.column_names)
        for layout in ("stacked", "labels")
    )
    inputs, mask, labels = torch.tensor(list(stacked["data"])).unbind(1)
    assert tokenizer.bos_token_id not in inputs[0]
    losses = torch.nn.functional.cross_entropy(model(inputs).logits.transpose(1, 2), labels, reduction="none")
    arguments = TrainingArguments(
        tmp_path, use_cpu=True, report_to="none", save_strategy="no", max_steps=5, learning_rate=1e-2
    )
    trainer = Trainer(model, arguments, DataCollatorForSeq2Seq(tokenizer), rows, rows)
    before = trainer.evaluate()["eval_loss"]
    assert before == pytest.approx(losses[mask == 1].mean().item(), abs=1e-5)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before - 1
