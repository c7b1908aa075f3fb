"""Spellings, dialects and errors."""

import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jev_dataset
from jev_dataset import JevError
from jev_dataset.io.files import from_objects
from jev_dataset.io.reading import read_entries

from ..support.records import FIXTURES, ask, exactly, noul, read, values, write

CASES = json.loads((FIXTURES / "cases.json").read_text())["cases"]
DESKS, LEVELS = {"post": None, "bank": None}, ["low", "mid", "high"]


def shares(question, field):
    weights = question[field]
    if weights is None and field == "soft" and question["label"] is not None:
        weights = [index == question["label"] for index in range(len(question["options"]))]
    return weights and pytest.approx([weight / sum(weights) for weight in weights])


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_cases(case, streaming, tmp_path):
    path = tmp_path / case["file"]
    path.write_bytes(case["text"].encode())
    if "error" in case:
        with pytest.raises(JevError) as raised:
            read(path, streaming=streaming)
        message = str(raised.value).replace(str(tmp_path), "")
        assert [word for word in case["error"] if word not in message] == []
        return
    for row, wanted in zip(jev_dataset.load(path, streaming=streaming)["train"], case["records"], strict=True):
        record = jev_dataset.to_record(row)
        assert exactly(record["state"]) == exactly(wanted["state"])
        assert list(record["questions"]) == list(wanted["questions"])
        for question, expected in zip(row["questions"], wanted["questions"].values()):
            assert list(record["questions"][question["name"]].get("criteria", ["false", "true"])) == expected["options"]
            assert (shares(question, "soft"), shares(question, "teacher")) == (expected["gold"], expected["teacher"])


@pytest.mark.parametrize(
    ("written", "canonical"),
    [
        ({"type": " NOUL ", "label": "No"}, {"type": "noul", "label": False}),
        (
            {"type": "noul", "criteria": {"Yes": "y", "no": "n"}},
            {"type": "noul", "criteria": {"true": "y", "false": "n"}},
        ),
        ({"type": "noul", "soft": {"true": 3, "false": 1}}, {"type": "noul", "soft": 0.75}),
        ({"type": "noul", "teacher": {"false": 2}}, {"type": "noul", "teacher": 0.0}),
        (
            {"type": "choice", "criteria": [2, 1], "label": 1},
            {"type": "choice", "criteria": {"2": None, "1": None}, "label": "1"},
        ),
        (
            {"type": "choice", "criteria": ["a", "A"], "label": "A"},
            {"type": "choice", "criteria": {"a": None, "A": None}, "label": "A"},
        ),
        (
            {"type": "choice", "criteria": DESKS, "soft": [1, 3]},
            {"type": "choice", "criteria": DESKS, "soft": {"post": 1.0, "bank": 3.0}},
        ),
        ({"type": "score", "criteria": LEVELS, "label": 1.0}, {"type": "score", "criteria": LEVELS, "label": 1}),
        (
            {"type": "score", "criteria": LEVELS, "label": 1.25},
            {"type": "score", "criteria": LEVELS, "soft": [0.0, 0.75, 0.25]},
        ),
        (
            {"type": "score", "criteria": ["1", "2", "3"], "label": 2},
            {"type": "score", "criteria": ["1", "2", "3"], "label": 2},
        ),
        (
            {"type": "score", "criteria": ["1", "2", "3"], "label": "3"},
            {"type": "score", "criteria": ["1", "2", "3"], "label": 2},
        ),
        (
            {"type": "score", "criteria": ["0", "1"], "label": "1"},
            {"type": "score", "criteria": ["0", "1"], "label": 1},
        ),
    ],
)
def test_spellings(written, canonical):
    assert exactly(read([ask(**written)])) == exactly([ask(**canonical)])


@pytest.mark.parametrize(
    ("question", "words"),
    [
        ({"type": "box"}, "'box' questions are not supported"),
        ({"label": True}, "unknown type: None"),
        ({"type": "choice"}, "no options"),
        ({"type": "choice", "criteria": ["a", "a"]}, "option listed twice: 'a'"),
        ({"type": "choice", "criteria": DESKS, "label": 0}, "label names no option: 0"),
        ({"type": "choice", "criteria": ["ab", "AB"], "label": "Ab"}, "ambiguous label"),
        ({"type": "choice", "criteria": DESKS, "soft": {"rail": 1}}, "soft key names no option: 'rail'"),
        ({"type": "choice", "criteria": DESKS, "soft": {"post": 1, "Post": 1}}, "names an option twice"),
        ({"type": "choice", "criteria": DESKS, "teacher": [0, 0]}, "teacher is all zero"),
        ({"type": "choice", "criteria": DESKS, "soft": [-1, 2]}, "soft is negative: -1"),
        ({"type": "choice", "criteria": DESKS, "soft": [float("nan"), 2]}, "not finite: nan in 'soft'"),
        ({"type": "choice", "criteria": DESKS, "soft": [10**400, 2]}, "soft is not finite"),
        ({"type": "score", "criteria": LEVELS, "label": 3}, "label names no level: 3"),
        ({"type": "score", "criteria": LEVELS, "label": -1}, "label names no level: -1"),
        ({"type": "score", "criteria": LEVELS, "label": True}, "label names no level: True"),
        ({"type": "score", "criteria": DESKS}, "criteria of the wrong shape"),
        ({"type": "noul", "label": "maybe"}, "label is not yes or no: 'maybe'"),
        ({"type": "noul", "soft": [0.2, 0.8]}, "ambiguous soft"),
        ({"type": "noul", "instructions": "\ud800"}, "not valid Unicode"),
        ({"type": "choice", "criteria": list(map(str, range(4097)))}, "too many options: 4,097"),
    ],
)
def test_a_bad_question_names_file_line_question_and_cause(question, words, tmp_path):
    with pytest.raises(JevError, match=f"data.jsonl, line 2, question 'q': .*{words}") as raised:
        read(write(tmp_path / "data.jsonl", [noul(), ask(**question)]))
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (noul(None), "no state"),
        ({"state": "s", "questions": {}}, "no questions"),
        ({"state": "s", "questions": ["late"]}, "questions are not an object"),
        (5, "record is not an object"),
        ({**noul(), "assets": {"a": {"type": "image"}}}, "'assets' are not supported"),
        (noul(nested(64)), "nesting too deep"),
        (noul(instructions=nested(62)), "nesting too deep"),
        ({**noul(), "meta": nested(64)}, "nesting too deep"),
        ({"state": "s", "questions": {str(n): {"type": "noul"} for n in range(4097)}}, "too many questions"),
        ({**noul(), "expected": {"other": True}}, "'other': expected names no question"),
        ({**noul(), "labels": {"q": False}}, "two different values for label"),
        ({**noul(), "answers": {"q": {"type": "score", "score": 1}}}, "answer of another type"),
        ({"state": "plain", "questions": json.dumps(noul()["questions"])}, "in 'state', which is read as JSON text"),
    ],
)
def test_a_bad_record(record, words, tmp_path):
    with pytest.raises(JevError, match=f"data.jsonl, line 2.*{words}"):
        read(write(tmp_path / "data.jsonl", [noul(), record]))


def test_records_at_the_limits_load():
    wide = {"state": 0, "questions": {str(n): {"type": "noul"} for n in range(4096)}}
    records = [noul(nested(63)), noul(instructions=nested(61)), wide, ask(type="score", criteria=list(range(4096)))]
    assert read(records) == records


def test_python_values_that_json_cannot_hold_are_refused():
    for state in ({1: "a"}, {"a"}, b"a", float("inf")):
        with pytest.raises(JevError, match="line 1"):
            read([noul(state)])


def test_dialects_mix_in_one_file_and_can_be_forced():
    bare = noul(label=None)
    records = [
        {**bare, "gold": {"q": {"label": "false", "probabilities": {"true": 0.25, "false": 0.75}, "raters": 4}}},
        {**bare, "labels": {"q": "yes"}, "answers": {"q": {"type": "noul", "noul": 0.5}}},
        {**bare, "answers": {"q": True}},
        noul(target={"true": 0.25, "false": 0.75}),
        {**noul(), "labels": ["just", "tags"]},
    ]
    assert read(records) == [
        noul(label=False, soft=0.25, gold={"raters": 4}),
        noul(teacher=0.5),
        noul(),
        noul(soft=0.25),
        records[4],
    ]
    assert read(records, dialect="jev") == records
    assert read(records, dialect="answers")[1] == {**noul(label=None, teacher=0.5), "labels": {"q": "yes"}}


def test_a_gold_label_in_digits_is_an_index():
    record = {**ask(type="score", criteria=["1", "2", "3"]), "gold": {"q": {"label": "1"}}}
    assert read([record])[0]["questions"]["q"]["label"] == 1


def row(group, name, state="s", **fields):
    return {
        "state": state,
        "question": "?",
        "kind": "noul",
        "options": [],
        "target": [1],
        "group_id": group,
        "question_id": name,
        **fields,
    }


def test_rows_join_only_neighbours_with_one_group_and_state():
    rows = [
        row(1, "a"),
        row(1, "b", src="x"),
        row(1, "a", "t"),
        row(2, "a", "t"),
        noul(),
        row(2, "b", "t"),
        row(None, "a"),
        row(None, "b"),
    ]
    records = read(rows)
    assert ["".join(record["questions"]) for record in records] == ["ab", "a", "a", "q", "b", "a", "b"]
    assert records[0]["questions"]["b"] == {"type": "noul", "instructions": "?", "soft": 1, "src": "x"}
    assert read([row(1, "a", options=["true", "false"], target=[0.75, 0.25])])[0]["questions"]["a"]["soft"] == 0.75
    with pytest.raises(JevError, match="line 2, question 'b': soft is above 1"):
        read([row(1, "a"), row(1, "b", target=[2])])


def test_too_many_rows_are_refused_at_the_limit_and_once():
    rows = iter([*(row(1, n) for n in range(5000)), row(2, "a")])
    entries = read_entries(from_objects(rows), "rows")
    assert (next(entries).result.cause, next(rows)["question_id"]) == ("too many questions", 4097)
    assert [entry.record.questions[0].name for entry in entries] == ["a"]


_KEYS = ["type", "criteria", "label", "soft", "teacher", "target", "probabilities", "noul", "choice", "score"]
_kinds = st.sampled_from(["choice", "score", "noul"])
_near_questions = st.fixed_dictionaries({"type": _kinds}, optional=dict.fromkeys(_KEYS[1:], values | st.just(LEVELS)))
_maps = st.fixed_dictionaries({"q": _near_questions | values}) | values
_near_records = st.fixed_dictionaries(
    {"state": values, "questions": _maps}, optional=dict.fromkeys(["gold", "expected", "answers", "labels"], _maps)
) | st.fixed_dictionaries(
    {"kind": _kinds | values, "question": values},
    optional=dict.fromkeys(row(1, 1).keys() - {"kind", "question"}, values),
)


@given(
    st.lists(_near_records, max_size=3), st.sampled_from([None, "jev", "kev", "gold", "expected", "answers", "rows"])
)
def test_anything_like_a_record_gives_a_stable_record_or_our_error(records, dialect):
    for entry in read_entries(from_objects(records), "fuzz", dialect):
        if isinstance(entry.result, JevError):
            assert entry.result.line
        else:
            canonical = entry.record.canonical()
            (again,) = read_entries(from_objects([canonical]), "fuzz", "jev")
            assert again.record.canonical() == canonical
