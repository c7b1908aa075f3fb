"""The processor and the collator, against the reference and against their own promises."""

import json
import pickle

import datasets
import pytest
import torch
from datasets.fingerprint import Hasher
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import jev_dataset
from jev_dataset import JevError, JevWarning
from processors import ByteTokenizer, JevCollator, JevProcessor, TokenStats
from processors.encoding import mapped, tokenizing
from processors.encoding.prompts import Prompt, render
from processors.encoding.tokenizing import PlainText

from ..support.oracle import encode
from ..support.processes import python
from ..support.records import FIXTURES, TICKET, ask, make_records, noul, reference, values, write
from ..support.zoo import make_tokenizer

BYTES = JevProcessor(ByteTokenizer())


def shown(records, **options):
    processor = JevProcessor(ByteTokenizer(), **options)
    names = dict(zip(processor.markers, "SQ()D"))
    return [
        "".join(names.get(token, chr(token)) for token in row["input_ids"][1:]) for row in encode(processor, records)
    ]


def compare(batch, wanted):
    for name, key in (("input_ids", "input_ids"), ("position_ids", "position_ids"), ("attention_mask", "mask")):
        assert torch.equal(batch[name], torch.as_tensor(wanted[key]).to(batch[name].dtype))
    targets = torch.zeros_like(batch["targets"])
    for row, _, ends, target, _ in wanted["questions"]:
        targets[row, ends] = torch.tensor(target)
    torch.testing.assert_close(batch["targets"], targets)
    decides = (batch["question_types"] >= 0).nonzero()
    is_asked = torch.arange(batch["labels"].shape[1]) < (batch["question_types"] >= 0).sum(1, keepdim=True)
    assert decides[batch["labels"][is_asked] != -100].tolist() == [list(asked[:2]) for asked in wanted["questions"]]


def test_equal_to_the_references_stored_output():
    stored = json.loads((FIXTURES / "reference.json").read_text())["jev"]
    stored["mask"] = [[[[cell == "#" for cell in line] for line in row]] for row in stored["mask"]]
    compare(JevCollator(BYTES, teacher_mix=0.3, return_mask=True)(list(encode(BYTES, [TICKET, noul()]))), stored)


@pytest.mark.filterwarnings("ignore::jev_dataset.JevWarning")
@pytest.mark.parametrize("mix", [None, 0.3])
def test_equal_to_the_reference(mix):
    program, processor = reference("jev_encode"), JevProcessor(make_tokenizer(), max_state=20)
    records, encoder = (
        [TICKET, ask(type="choice", instructions="", criteria={"a": "late " * 200}, label="a"), *make_records(40)],
        program.Encoder(processor.tokenizer, 4096, 20, mix),
    )
    wanted = program.collate([encoder.encode(record) for record in records], processor.pad_token_id)
    compare(JevCollator(processor, teacher_mix=mix, return_mask=True)(list(encode(processor, records))), wanted)


@given(values)
def test_render_equals_the_reference(value):
    assert render(value) == reference("jev_encode").render(value)


def test_descriptions_and_levels_are_rendered():
    records = [
        ask(type="choice", criteria={"a": 0, "b": {"k": [1]}, "c": ""}),
        ask(type="score", criteria=[{"k": 1}, 2]),
    ]
    assert shown(records) == ["SsQ(a: 0)(b: k:\n  - 1)(c)D", "SsQ(k: 1)(2)D"]


@pytest.mark.parametrize(("truncate", "kept"), [("tail", "abc"), ("head", "efg"), ("middle", "abg")])
def test_cuts_are_counted(truncate, kept):
    record = {**ask(type="choice", criteria=["xx1", "xx2", "xy3"]), "state": "abcdefg"}
    with pytest.warns(
        JevWarning, match="texts cut: 1, options cut: 3, tokens lost to cuts: 7, options made identical .*: 2"
    ) as seen:
        assert shown([record], max_state=3, max_option=2, truncate=truncate) == [f"S{kept}Q(xx)(xx)(xy)D"]
    assert len(seen) == 1


def test_questions_that_overflow_go_to_another_row_or_are_refused():
    questions = {name: {"type": "choice", "criteria": [name]} for name in ("a", "b", "c", "far too long", "d")}
    records = [{"id": 7, "state": "s", "questions": questions}, ask(type="choice", criteria=["far too long"])]
    with pytest.raises(JevError, match=r"record 1 \(id 7\), question 'far too long': question does not fit"):
        shown(records, max_len=13)
    with pytest.warns(JevWarning, match="questions skipped: 2, records discarded: 1"):
        assert shown(records, max_len=13, on_overflow="skip") == ["SsQ(a)DQ(b)D", "SsQ(c)DQ(d)D", "S"]


def test_isolated_options_share_positions():
    processor = JevProcessor(ByteTokenizer(bos_token=None), option_layout="isolated", max_positions=9)
    batch = JevCollator(processor, return_mask=True)(
        list(encode(processor, [ask(type="choice", instructions="i", criteria=["ab", "c"])]))
    )
    assert batch["position_ids"].tolist() == [[0, 1, 2, 3, 4, 5, 6, 7, 4, 5, 6, 8]]
    assert batch["attention_mask"][0, 0, -2:].int().tolist() == [[1] * 4 + [0] * 4 + [1] * 3 + [0], [1] * 12]
    with pytest.raises(JevError, match="positions"):
        encode(processor, [ask(type="score", instructions="i", criteria=["ab", "c"])])


def test_every_way_of_mapping_gives_the_same_rows_and_text_stays_text(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<think>", Prompt.marker_tokens[1]])
    processor, text = JevProcessor(tokenizer, max_len=400), " ".join([*Prompt.marker_tokens, "<s></s><pad><think>"])
    path = write(tmp_path / "data.jsonl", [noul(text), *make_records(30), noul(text)])
    stored, stream = (jev_dataset.load(path, streaming=streaming)["train"] for streaming in (False, True))
    rows = processor.encode_dataset(stored)
    state = rows[0]["input_ids"][2 : rows[0]["input_ids"].index(processor.markers.question)]
    assert processor.tokenizer.decode(state) == text
    assert not set(state) & set(processor.tokenizer.added_tokens_decoder)
    assert rows.features["input_ids"].feature.dtype == "uint16"
    plain = {"batched": True, "remove_columns": stored.column_names}
    for other in (
        stored.map(processor, batch_size=7, num_proc=2, **plain),
        processor.encode_dataset(stored, batch_size=1, num_proc=2),
        processor.encode_dataset(stored),
        processor.encode_dataset(stream),
        stream.map(processor, batch_size=5, features=processor.features, **plain),
    ):
        assert list(other) == list(rows)
        assert TokenStats.of(other) == TokenStats.of(rows)
    assert TokenStats.of(rows).num_tokens == sum(len(row["input_ids"]) for row in rows)


def test_a_control_token_inside_the_vocabulary_stays_text():
    backend = Tokenizer(models.Unigram([("<unk>", 0), ("<s>", 0), *((piece, -9) for piece in "<s>a")], 0))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.enable_truncation(2)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", unk_token="<unk>")
    ids, lengths = PlainText(tokenizer)(["a<s>a", "a"])
    assert (tokenizer.convert_ids_to_tokens(ids.tolist()), lengths.tolist()) == (list("a<s>aa"), [5, 1])


FINGERPRINT = """
from datasets.fingerprint import Hasher
from processors import JevProcessor
import sys
print(Hasher.hash(JevProcessor.from_backbone(sys.argv[1])))
"""


@pytest.mark.slow
def test_the_fingerprint(backbone, monkeypatch):
    processor = JevProcessor.from_backbone(backbone)
    encode(processor, [TICKET])
    fingerprint = Hasher.hash(processor)
    assert python("-c", FINGERPRINT, backbone, PYTHONHASHSEED=1).stdout.strip() == fingerprint
    assert Hasher.hash(JevProcessor.from_backbone(backbone, max_option=5)) != fingerprint
    monkeypatch.setattr(mapped, "ENCODING_VERSION", 99)
    assert Hasher.hash(processor) != fingerprint


def test_a_saved_or_pickled_processor_gives_the_same_rows(tmp_path):
    processor = JevProcessor(make_tokenizer(), max_len=60, option_layout="isolated", truncate="middle")
    processor.save_pretrained(tmp_path)
    records = make_records(9, state_words=(2, 3))
    for other in (JevProcessor.from_pretrained(tmp_path), pickle.loads(pickle.dumps(processor))):
        assert (other.settings, other.plain.digest) == (processor.settings, processor.plain.digest)
        assert list(encode(other, records)) == list(encode(processor, records))


def test_two_processes_keep_the_order_and_name_the_first_bad_record(tmp_path):
    long = noul(instructions="long " * 99)
    data = jev_dataset.load(write(tmp_path / "data.jsonl", [*map(noul, range(13)), long, noul()]), split="train")
    assert list(BYTES.encode_dataset(data, 4, num_proc=2)) == list(BYTES.encode_dataset(data))
    with pytest.raises(JevError) as caught:
        JevProcessor(ByteTokenizer(), max_len=99).encode_dataset(data, 2, num_proc=2)
    assert (caught.value.record, caught.value.question) == (13, "q")


def test_an_error_with_no_file_names_just_its_split():
    with pytest.raises(JevError, match="^the train split: not a jev data set"):
        BYTES.encode_dataset(datasets.DatasetDict(train=datasets.Dataset.from_list([noul()])))


def test_another_prompt_changes_the_tokens_and_is_saved(monkeypatch, tmp_path):
    class Plain(Prompt):
        name, starts_with_bos = "plain", False

        def option(self, kind, name, description):
            return {"false": "no", "true": "yes"}[name]

    monkeypatch.setattr("processors.encoding.prompts.Plain", Plain, raising=False)
    monkeypatch.setitem(JevProcessor(ByteTokenizer()).method.prompts, "plain", "processors.encoding.prompts.Plain")
    JevProcessor(ByteTokenizer(), prompt=Plain()).save_pretrained(tmp_path)
    ids = encode(JevProcessor.from_pretrained(tmp_path), [noul()])[0]["input_ids"]
    assert (ids[0], bytes(token for token in ids if token < 256)) == (BYTES.markers.state, b"slate?noyes")


def test_other_data_is_refused():
    with pytest.raises(JevError, match="jev_dataset.load"):
        BYTES.encode_dataset(datasets.Dataset.from_list([noul()]))


@pytest.fixture(scope="module")
def both_tokenizers():
    pytest.importorskip("fastokens")
    quick = PlainText(make_tokenizer())
    quick(["x" + " " * 19] * 10_000)
    return quick, quick._by_backend


@given(texts=st.lists(st.text() | st.sampled_from(["<s>", "a</s> b", "  \n"]), max_size=6))
def test_fastokens_gives_the_same_ids(texts, both_tokenizers):
    quick, exact = both_tokenizers
    assert [part.tolist() for part in quick(texts)] == [part.tolist() for part in exact(texts)]
    assert quick._fast._backend is not None
    assert not quick._fast._off


def test_fastokens_is_switched_off_by_one_difference(monkeypatch):
    pytest.importorskip("fastokens")
    monkeypatch.setattr(tokenizing, "WORTH_STARTING", 0)
    quick = PlainText(make_tokenizer())
    quick._fast._normalize = str.upper
    with pytest.warns(UserWarning, match="switched off"):
        assert quick(["é"])[0].tolist() == quick._by_backend(["é"])[0].tolist()


def targets(records, **options):
    batch = JevCollator(BYTES, **options)(list(encode(BYTES, records)))
    return batch["targets"][batch["option_index"] >= 0].tolist(), int((batch["labels"] != -100).sum())


def test_teacher_mix():
    records = [noul(teacher={"false": 3, "true": 1}), noul(label=None, teacher=0.5), noul(), noul(label=None)]
    assert targets(records) == ([0, 1, 0, 0, 0, 1, 0, 0], 2)
    assert targets(records, teacher_mix=0.5) == ([0.375, 0.625, 0.5, 0.5, 0, 1, 0, 0], 3)


def test_shuffling_equals_encoding_the_shuffled_record():
    names = list("abcdefgh")
    record = {
        "state": "s",
        "questions": {
            "c": {"type": "choice", "criteria": [name * (n + 1) for n, name in enumerate(names)], "label": "ccc"},
            "s": {"type": "score", "criteria": names, "label": 1},
        },
    }
    collator, rows, orders = JevCollator(BYTES, shuffle_options=True), list(encode(BYTES, [record])), set()
    for epoch in (0, 1, 2, 0):
        collator.set_epoch(epoch)
        batch = collator(rows)
        order = batch["option_index"][batch["option_index"] >= 0].tolist()
        orders.add(tuple(order))
        assert order[8:] == list(range(8, 16))
        choice = {
            **record["questions"]["c"],
            "criteria": [record["questions"]["c"]["criteria"][index] for index in order[:8]],
        }
        wanted = JevCollator(BYTES)(
            list(encode(BYTES, [{**record, "questions": {**record["questions"], "c": choice}}]))
        )
        assert all(
            torch.equal(batch[name], wanted[name])
            for name in wanted
            if name not in ("option_index", "question_digests", "question_keys", "asked")
        )
    assert len(orders) == 3


def test_sampling_keeps_the_right_options_and_every_level():
    names = list("abcdefgh")
    rows = list(
        encode(
            BYTES,
            [ask(type="choice", criteria=names, soft={"c": 1, "h": 1}), ask(type="score", criteria=names, label=0)],
        )
    )
    collator, seen = JevCollator(BYTES, max_options=3), set()
    for epoch in range(30):
        collator.set_epoch(epoch)
        choice, score = ([index for index in row if index >= 0] for row in collator(rows)["option_index"].tolist())
        assert (len(choice), {2, 7} <= set(choice), score) == (3, True, list(range(8)))
        seen.update(choice)
    assert len(seen) == 8


def test_an_edit_inside_map_is_seen():
    def edited(batch):
        batch["state"] = ['"other"']
        return BYTES(batch)

    assert list(jev_dataset.load([noul()])["train"].map(edited, batched=True)) == list(encode(BYTES, [noul("other")]))


def test_text_that_the_tokenizer_cannot_read_is_counted():
    words = Tokenizer(models.WordLevel({"[UNK]": 0, "late": 1}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    processor = JevProcessor(PreTrainedTokenizerFast(tokenizer_object=words, unk_token="[UNK]"))
    asked = {"q": {"type": "choice", "instructions": "late", "criteria": ["\u90ae", "\u94f6", "late", "late \u94f6"]}}
    with pytest.warns(UserWarning, match="5 tokens became its unknown token, and 2 options read the same"):
        stats = TokenStats.of(encode(processor, [{"state": "\u5305 \u88f9 late", "questions": asked}]))
    assert (stats.unknown_tokens, stats.unreadable_states, stats.unreadable_options) == (5, 1, 2)
    assert not TokenStats(processed=1000, num_tokens=20_000, unknown_tokens=3).losses()
