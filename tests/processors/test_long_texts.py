"""Only the ends of a very long text are tokenized, and the ids are those of the whole."""

import random

import pyarrow as pa
import pytest

import jev_dataset
from jev_dataset.records import record
from processors import ByteTokenizer, CompletionProcessor, JevProcessor, TokenStats
from processors.encoding import tokenizing

from ..support.records import noul, write
from ..support.zoo import make_tokenizer

WORDS = ["parcel", "refund", " ", "  ", "\n", "日本語", "🙂", "12345", ".", "é"]
TEXTS = ["".join(random.Random(0).choices(WORDS, k=40_000)), "el" * 50_001, " " * 100_001 + "late", "1234567" * 15_000]


@pytest.mark.parametrize("truncate", ["tail", "head", "middle"])
@pytest.mark.parametrize("tokenizer", [make_tokenizer, ByteTokenizer])
def test_the_ids_are_those_of_the_whole_text(tokenizer, truncate, monkeypatch):
    processor = JevProcessor(tokenizer(), 200, 101, truncate=truncate)
    table, seen = jev_dataset.load([noul(text) for text in TEXTS])["train"].data.table, []
    call = tokenizing.PlainText._by_backend
    monkeypatch.setattr(
        tokenizing.PlainText, "_by_backend", lambda self, texts: seen.extend(texts) or call(self, texts)
    )
    found = processor.encode_batch(table)
    assert sum(map(len, seen)) < 0.2 * sum(map(len, TEXTS))
    monkeypatch.setattr(tokenizing, "_LONG", 1 << 30)
    wanted = processor.encode_batch(table)
    assert found["input_ids"] == wanted["input_ids"]
    assert TokenStats.of(found).cut_tokens == pytest.approx(TokenStats.of(wanted).cut_tokens, rel=0.05)
    assert "estimate" in TokenStats.of(found).losses()


def test_batches_are_bounded_in_bytes(monkeypatch):
    processor, table = (
        JevProcessor(ByteTokenizer()),
        jev_dataset.load([noul("x" * n) for n in range(300)])["train"].data.table,
    )
    wanted = processor.encode_batch(table)
    monkeypatch.setattr(record, "_TABLE_BYTES", 5000)
    monkeypatch.setattr(tokenizing, "_CHUNK", 1000)
    parts = list(record.in_parts([table]))
    assert max(part.nbytes for part in parts) <= 5000 and pa.concat_tables(parts) == table
    assert processor.encode_batch(table) == wanted


def test_predict_has_the_settings_that_its_error_names(cli, trained):
    long = {
        "state": "late",
        "questions": {"long": {"type": "noul", "instructions": "why? " * 4000}, **noul()["questions"]},
    }
    said = cli("predict", trained, write("data.jsonl", [long]), status=1).err
    assert all(flag in said for flag in ("--max-len", "--max-state", "--on-overflow skip"))
    done = cli("predict", trained, "data.jsonl", "--on-overflow", "skip", "--max-len", 500, "--max-state", 99)
    assert list(done.json["answers"]) == ["q"] and "questions skipped: 1" in done.err


def test_tokens_added_after_first_use_count(tmp_path):
    data = jev_dataset.load(write(tmp_path / "data.jsonl", [noul("a zzyzx")]))["train"]
    processor, completions = JevProcessor(make_tokenizer()), CompletionProcessor(make_tokenizer())
    processor.encode_dataset(data), completions.encode("a", "zzyzx")
    for each in (processor, completions):
        each.tokenizer.add_tokens(["zzyzx"])
    assert processor.vocab_size - 1 in processor.encode_dataset(data)[0]["input_ids"]
    assert len(completions.tokenizer) - 1 in completions.encode("a", "zzyzx")[0]
