import json
import pickle
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import jev_dataset
from processors import ByteTokenizer, CompletionProcessor, JevProcessor, RestrictedBPETokenizer

from ..support.oracle import encode
from ..support.records import TICKET, make_records, noul, reference, write
from ..support.zoo import make_tokenizer

BYTES, BASE = ByteTokenizer(), make_tokenizer()
TEXTS = ["my parcel is late", "my refund is late too", "café <s> <|sep|> now"]


def restricted(size=200):
    return RestrictedBPETokenizer.from_texts(TEXTS, size, base=BASE)


@given(st.lists(st.text() | st.sampled_from(["<s>", "<pad>", "<0x41>", " ."])).map("".join))
def test_any_text_is_its_bytes_and_round_trips(text):
    assert BYTES.encode(text) == list(text.encode())
    assert BYTES.decode(BYTES.encode(text)) == text


def test_bytes_equal_the_reference_and_share_its_vocab_file(tmp_path):
    theirs = reference("twentyq_tokenizer").TwentyQTokenizer()
    assert BYTES.get_vocab() == theirs.get_vocab()
    assert BYTES.tokenize("a é\n") == theirs.tokenize("a é\n")
    broken = [257, 0xC3, 0xA9, 0xFF, 65, 258]
    assert BYTES.decode(broken, skip_special_tokens=True) == theirs.decode(broken)
    theirs.questions, theirs.targets = ["Alive?"], ["café"]
    theirs.save_pretrained(tmp_path / "theirs")
    ByteTokenizer.from_pretrained(tmp_path / "theirs").save_pretrained(tmp_path / "ours")
    assert (tmp_path / "ours" / "vocab.json").read_text() == (tmp_path / "theirs" / "vocab.json").read_text()


def test_questions_and_targets_come_from_a_data_set(tmp_path):
    ByteTokenizer.from_dataset([noul(), noul(criteria={"true": "yes"})]).save_pretrained(tmp_path)
    wanted = {"questions": ["late?"], "targets": ["false", "true", "true: yes"]}
    assert json.loads((tmp_path / "vocab.json").read_text()) == wanted
    assert (
        AutoTokenizer.from_pretrained(tmp_path).targets
        == pickle.loads(pickle.dumps(AutoTokenizer.from_pretrained(tmp_path))).targets
        == wanted["targets"]
    )


@pytest.mark.parametrize("size", [6, 12, 200])
def test_restricted_equals_the_reference(size, monkeypatch):
    """The reference gets our test tokenizer in place of tiktoken's GPT-2, which would need a download."""
    base = SimpleNamespace(encode=lambda text, **_: BASE.encode(text, split_special_tokens=True), decode=BASE.decode)
    monkeypatch.setitem(sys.modules, "tiktoken", SimpleNamespace(get_encoding=lambda _: base))
    theirs, ours = reference("bpe_tokenizer").BPETokenizer(size), restricted(size)
    theirs.build_vocab(TEXTS)
    assert len(ours) == theirs.vocab_size
    for text in [*TEXTS, "the unseen week", ""]:
        assert ours.encode(text) == ours(text)["input_ids"] == theirs.encode(text)
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == theirs.decode(theirs.encode(text))
        assert ours.encode_qa(text, "late", text or None) == theirs.encode_qa(text, "late", text or None)


def test_ties_go_to_the_first_seen_and_coverage_is_counted():
    tokenizer = RestrictedBPETokenizer.from_texts(["zyx", "x"], 5, base=BYTES)
    assert (tokenizer.encode("xzy"), tokenizer.coverage, tokenizer.coverage_of(["xy"])) == ([3, 4, 1], 0.75, 0.5)
    assert tokenizer("x", "z")["input_ids"] == tokenizer.encode_qa("x", "z")[0] == [3, 2, 4, 2]


def test_from_dataset_counts_what_the_model_sees(tmp_path):
    records, processor = [TICKET, *make_records(20)], JevProcessor(BASE)
    seen = Counter(
        token
        for row in encode(processor, records)
        for token in row["input_ids"]
        if token not in (0, *processor.markers)
    )
    path = write(tmp_path / "data.jsonl", records)
    for data in (records, path, jev_dataset.load(path), jev_dataset.load(path, streaming=True)["train"]):
        tokenizer = RestrictedBPETokenizer.from_dataset(data, 33, base=BASE)
        assert tokenizer.convert_ids_to_tokens(list(range(3, 33))) == BASE.convert_ids_to_tokens(
            [token for token, _ in seen.most_common(30)]
        )
        assert tokenizer.coverage_of(data) == tokenizer.coverage


@pytest.mark.parametrize("make", [ByteTokenizer, restricted])
def test_they_are_transformers_tokenizers(make, tmp_path):
    tokenizer = make()
    size = len(tokenizer)
    tokenizer.add_tokens(["zebra", "okapi"])
    tokenizer.save_pretrained(tmp_path)
    for each in (tokenizer, pickle.loads(pickle.dumps(tokenizer)), AutoTokenizer.from_pretrained(tmp_path)):
        assert type(each) is type(tokenizer)
        batch = each(["zebraokapi", TEXTS[2]], padding=True, return_tensors="pt")
        assert batch["input_ids"][0, :3].tolist() == [size, size + 1, each.pad_token_id]
        assert batch["attention_mask"][0].sum() == 2
        assert not set(batch["input_ids"][1].tolist()) & set(each.all_special_ids)
        assert each.batch_decode(batch["input_ids"], skip_special_tokens=True) == ["zebraokapi", TEXTS[2]]


@pytest.mark.parametrize("make", [ByteTokenizer, restricted])
def test_they_work_in_both_processors(make, tmp_path):
    tokenizer = make()
    JevProcessor(tokenizer).save_pretrained(tmp_path)
    processor = JevProcessor.from_pretrained(tmp_path)
    for row in processor.encode_dataset(jev_dataset.load([noul(TEXTS[2])] * 2), num_proc=2)["train"]:
        ids = row["input_ids"]
        assert ids[ids.index(processor.markers.state) + 1 : ids.index(processor.markers.question)] == tokenizer.encode(
            TEXTS[2]
        )
    inputs, mask, labels = CompletionProcessor(tokenizer, 64).encode(*TEXTS[:2])[0][0]
    assert tokenizer.decode(labels[mask == 1]) == TEXTS[1]
