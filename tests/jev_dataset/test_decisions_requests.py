"""OpenAI's decisions requests, and gateways' names for a noul, load as records."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jev_dataset
from jev_dataset import JevError
from jev_dataset.io import decisions
from jev_dataset.io.reading import parse_objects

from ..support.records import read, write

LEVELS = [{"label": "low"}, {"label": "high", "description": "Today"}]
ASKED = [
    {"type": "predicate", "name": "q2", "instructions": "Refund?", "label": True},
    {
        "type": "choice",
        "instructions": "Team?",
        "choices": [{"value": "bank", "description": "Money"}, {"value": "post"}],
    },
    {
        "type": "score",
        "name": "urgency",
        "instructions": [{"type": "input_text", "text": "Urgent?"}],
        "levels": LEVELS,
        "label": "high",
    },
]
REQUEST = {"model": "m", "input": "Send it back.", "questions": ASKED}
QUESTIONS = {
    "q2": {"type": "noul", "instructions": "Refund?", "label": True},
    "q2_": {"type": "choice", "instructions": "Team?", "criteria": {"bank": "Money", "post": None}},
    "urgency": {"type": "score", "instructions": "Urgent?", "criteria": ["low", "high: Today"], "label": 1},
}


def parse(value):
    return next(parse_objects([value]))[0]


def test_a_request_and_a_log_of_one(tmp_path):
    answers = [
        {"type": "predicate", "probability": 0.75},
        {
            "type": "choice",
            "choice": "post",
            "probabilities": [{"value": "post", "probability": 0.9}, {"value": "bank", "probability": 0.1}],
        },
        {"type": "refusal"},
    ]
    plain, logged = read(write(tmp_path / "a.jsonl", [REQUEST, {"request": REQUEST, "response": {"answers": answers}}]))
    assert plain == {"model": "m", "state": "Send it back.", "questions": QUESTIONS}
    assert [question.get("teacher") for question in logged["questions"].values()] == [
        0.75,
        {"bank": 0.1, "post": 0.9},
        None,
    ]


@pytest.mark.parametrize(
    "messages, state",
    [
        ([{"role": "user", "content": "Hi"}], "Hi"),
        ([{"role": "user", "content": [{"type": "input_text", "text": text} for text in "ab"]}], "a\nb"),
        ([{"role": "user", "content": [{"type": "input_json", "data": {"a": [1]}}]}], {"a": [1]}),
        (
            [
                {"type": "message", "role": "user", "content": "Hi"},
                {"role": "assistant", "content": [{"type": "output_text", "text": "Yes?"}]},
            ],
            [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}],
        ),
    ],
)
def test_messages_become_a_state(messages, state):
    assert parse({**REQUEST, "input": messages}).canonical()["state"] == state


@pytest.mark.parametrize(
    "change, words",
    [
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]}, "input_image"),
        ({"questions": [ASKED[0], ASKED[0]]}, "q2.*asked twice"),
        ({"questions": [{**ASKED[1], "choices": [{"value": True}, {"value": "true"}]}]}, "q1.*listed twice"),
        ({"questions": [{**ASKED[1], "choices": ["bank"]}]}, "q1.*choices of the wrong shape"),
        ({"questions": [{**ASKED[2], "levels": [{}]}]}, "urgency.*needs its 'label'"),
        ({"answers": [{"type": "refusal"}]}, "1 answers to 3 questions"),
    ],
)
def test_a_bad_request_is_named(change, words, tmp_path):
    with pytest.raises(JevError, match=f"a.jsonl.*line 1.*{words}"):
        jev_dataset.load(write(tmp_path / "a.jsonl", [REQUEST | change]))


@pytest.mark.parametrize("kind", ["boolean", " Predicate"])
def test_other_names_for_a_noul(kind):
    record = {
        "state": "a",
        "questions": {"q": {"type": kind, "label": True}},
        "answers": {"q": {"type": kind, "probability": 0.5}},
    }
    question = parse(record).questions[0]
    assert (question.type, question.label, question.teacher) == ("noul", 1, [0.5, 0.5])
    assert parse({"state": "a", "question": "Is it?", "kind": kind, "target": [0.25]}).questions[0].soft == [0.75, 0.25]


TEXT = st.text("ab \né", min_size=1, max_size=4)
CRITERIA = {
    "choice": st.dictionaries(TEXT | st.just("true"), st.none() | TEXT, min_size=1, max_size=3),
    "score": st.lists(TEXT, min_size=1, max_size=3),
    "noul": st.dictionaries(st.sampled_from(["true", "false"]), TEXT),
}
QUESTION = st.one_of(
    st.fixed_dictionaries({"type": st.just(kind), "instructions": TEXT, "criteria": criteria})
    for kind, criteria in CRITERIA.items()
)


@given(TEXT, st.dictionaries(TEXT, QUESTION, min_size=1, max_size=3))
def test_a_record_comes_back_from_its_request(state, questions):
    record = parse({"state": state, "questions": questions})
    again = parse(decisions.write(state, record.questions))
    assert (again.state, [each[:5] for each in again.questions]) == (
        record.state,
        [each[:5] for each in record.questions],
    )


STARS = {"type": "score", "name": "s", "levels": [{"label": name, "description": "d"} for name in ("1", "2", "top")]}
NOULS = [{"type": "predicate", "name": name} for name in "ab"]


@pytest.mark.parametrize("field", ["labels", "expected", "answers"])
def test_a_label_beside_the_request_names_a_level(field):
    records = ({"input": "x", "questions": [STARS], field: {"s": label}} for label in ("1", "top", 1))
    assert [parse(record).questions[0].label for record in records] == [0, 2, 1]


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"answers": [{**each, "probability": 0.5} for each in NOULS[::-1]]}, "'b' answers it"),
        ({"input": [{"type": "input_image", "image_url": "data:,"}]}, "unsupported part"),
        ({"input": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "unsupported part"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]}, "unsupported part"),
        ({"questions": [{**STARS, "criteria": ["low", "high"]}]}, "options given twice"),
    ],
)
def test_what_would_be_misread_is_refused(changes, words):
    with pytest.raises(jev_dataset.JevError, match=words):
        parse({"input": "x", "questions": NOULS, **changes})


def test_a_table_takes_the_other_names_too():
    rows = jev_dataset.from_table([{"text": "a", "late": "yes"}], "text", {"late": {"type": "Boolean"}})
    assert rows[0]["questions"][0]["type"] == "noul"
