"""Records for tests: literal, seeded, and drawn by hypothesis."""

import importlib.util
import json
import random
from pathlib import Path

import pytest
from hypothesis import strategies as st

import jev_dataset

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
SHARED = ROOT.parent / "shared"

TICKET = {
    "id": "t-1",
    "state": {"subject": "Parcel late", "lines": [1, 2.5, {"paid": True, "note": None}], "more": {}},
    "questions": {
        "team": {
            "type": "choice",
            "instructions": "Which team?",
            "criteria": {"billing": "refund and invoice", "shipping": None, "account": ""},
            "label": "shipping",
            "teacher": {"billing": 0.25, "shipping": 0.5, "account": 0.25},
        },
        "angry": {
            "type": "noul",
            "instructions": {"ask": "angry?"},
            "criteria": {"true": " furious "},
            "label": False,
            "teacher": 0.2,
        },
        "urgency": {
            "type": "score",
            "instructions": "How urgent?",
            "criteria": ["low", 2, "high"],
            "label": 1,
            "soft": [1, 7, 2],
        },
    },
}
_WORDS = "the my parcel is late refund password invoice app wrong week now I need it help order".split()  # noqa: SIM905


def noul(state="s", **fields):
    return {"state": state, "questions": {"q": {"type": "noul", "instructions": "late?", "label": True, **fields}}}


def ask(**question):
    return {"state": "s", "questions": {"q": question}}


def make_records(count, seed=0, state_words=(3, 20), most_questions=4):
    rng = random.Random(seed)

    def words(low, high):
        return " ".join(rng.choices(_WORDS, k=rng.randint(low, high)))

    def question():
        kind, size = rng.choice(["choice", "score", "noul"]), rng.randint(2, 5)
        asked = {"type": kind, "instructions": words(1, 5)}
        if kind == "noul":
            return {**asked, "label": rng.random() < 0.5, "teacher": rng.random()}
        if kind == "score":
            return {
                **asked,
                "criteria": [words(1, 2) for _ in range(size)],
                "soft": [rng.random() for _ in range(size)],
            }
        names = rng.sample(_WORDS, size)
        return {
            **asked,
            "criteria": {name: rng.choice([None, words(1, 3)]) for name in names},
            "label": rng.choice(names),
        }

    return [
        {
            "id": index,
            "state": words(*state_words),
            "questions": {f"q{n}": question() for n in range(rng.randint(1, most_questions))},
        }
        for index in range(count)
    ]


def write(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return str(path)


def read(source, **options):
    return [jev_dataset.to_record(row) for row in jev_dataset.load(source, **options)["train"]]


def exactly(value):
    """Text that differs if order, types or values do."""
    return json.dumps(value)


def reference(name):
    path = SHARED / "reference" / f"{name}.py"
    if not path.exists():
        pytest.skip("the reference programs are not beside this checkout")
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


texts = st.text(max_size=8)
_scalars = (
    st.none() | st.booleans() | st.integers(-(2**80), 2**80) | st.floats(allow_nan=False, allow_infinity=False) | texts
)
values = st.recursive(
    _scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3), max_leaves=5
)
_weights = st.integers(1, 9) | st.floats(1e-12, 1)
_extras = st.dictionaries(st.sampled_from(["id", "src", "_meta", "é"]), values, max_size=2)


@st.composite
def _questions(draw):
    kind = draw(st.sampled_from(["choice", "score", "noul"]))
    if kind == "choice":
        criteria = draw(st.dictionaries(texts, values, min_size=1, max_size=4))
        label, soft = st.sampled_from(list(criteria)), st.fixed_dictionaries(dict.fromkeys(criteria, _weights))
    elif kind == "score":
        criteria = draw(st.lists(values, min_size=1, max_size=4))
        label, soft = (
            st.integers(0, len(criteria) - 1),
            st.lists(_weights, min_size=len(criteria), max_size=len(criteria)),
        )
    else:
        criteria = draw(st.dictionaries(st.sampled_from(["false", "true"]), values))
        label, soft = st.booleans(), st.floats(0, 1) | st.integers(0, 1)
    optional = {"instructions": values, "label": st.none() | label, "soft": st.none() | soft, "teacher": soft}
    question = {
        "type": kind,
        "criteria": criteria,
        **draw(st.fixed_dictionaries({}, optional=optional)),
        **draw(_extras),
    }
    return dict(draw(st.permutations(list(question.items()))))


@st.composite
def canonical_records(draw):
    state = draw(values.filter(lambda value: value is not None))
    record = {
        "state": state,
        "questions": draw(st.dictionaries(texts, _questions(), min_size=1, max_size=3)),
        **draw(_extras),
    }
    return dict(draw(st.permutations(list(record.items()))))


def flat(value, path=""):
    """The leaves of a JSON value by their path, for `pytest.approx`."""
    if isinstance(value, dict | list):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: leaf for name, part in parts for key, leaf in flat(part, f"{path}/{name}").items()}
    return {path: value}
