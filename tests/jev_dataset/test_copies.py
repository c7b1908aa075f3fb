"""Near copies have one definition, which is held equal to a comparison of every pair."""

import gzip
import json
import random
import re
import tracemalloc
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import jev_dataset
from jev_dataset import JevWarning, mix
from jev_dataset.corpus import copies, words
from jev_dataset.records.record import copy_digest, digest
from jev_dataset.records.values import dumps

from ..support.records import ROOT, noul

BANKING = next((path for folder in ROOT.parents if (path := folder / "shared/data/banking77").exists()), None)


def text(seed, count=20):
    draws = random.Random(seed)
    return " ".join(f"w{draws.randrange(5000)}" for _ in range(count))


def runs(state):
    return [state[start : start + 13] for start in range(len(state) - 12)]


def telling_runs(states, sources):
    """For each state, the runs that touch no boilerplate."""
    distinct = set(zip(states, sources))
    boilerplate = set()
    for members in [distinct, *({pair for pair in distinct if pair[1] == name} for name in set(sources))]:
        counts = Counter(run for state, _ in members for run in set(runs(state)))
        boilerplate |= {run for run, count in counts.items() if count > min(100, max(10, len(members) ** 0.5))}
    telling = []
    for own in map(runs, states):
        common = [start for start, run in enumerate(own) if run in boilerplate]
        telling.append({run for start, run in enumerate(own) if all(abs(start - other) >= 13 for other in common)})
    return telling


def are_copies(one, other, shared_runs):
    """The rule of docs/corpora.md, for two tuples of words."""
    shorter, longer = sorted([one, other], key=len)
    added = len(longer) - len(shorter)
    rest = iter(longer)
    return bool(
        (shorter and shorter == longer)
        or (len(shorter) >= 3 and added <= min(12, len(shorter)) and all(word in rest for word in shorter))
        or (len(shorter) >= 8 and any(longer[at : at + len(shorter)] == shorter for at in range(added + 1)))
        or (shared_runs and (len(shorter) <= 300 or shared_runs >= len(shorter) / 10))
    )


def indexed(states, sources=None):
    index = words.States()
    for state, source in zip(states, sources or [""] * len(states)):
        index.add(dumps(state), source)
    return index


def found(evaluated, states):
    ranks = np.repeat([1, 0], [len(evaluated), len(states)])
    return copies.originals(indexed([*evaluated, *states]), ranks)[len(evaluated) :].tolist()


def tangle(seed, count=130):
    """States that are made from each other, with few enough different words to be alike by chance too."""
    draws = random.Random(seed)
    vocabulary = draws.choice([3, 12, 3000])

    def new(size):
        return [f"w{draws.randrange(vocabulary)}" for _ in range(size)]

    footer = new(15)
    states = [new(4)]
    while len(states) < count:
        state = list(draws.choice(states))
        match draws.randrange(7):
            case 0:
                state = new(draws.choice([0, 1, 2, 3, 5, 7, 8, 12, 13, 30]))
            case 1:
                for word in new(draws.choice([0, 1, 2, 3, 4, 12, 13])):
                    state.insert(draws.randint(0, len(state)), word)
            case 2:
                state = new(draws.randrange(20)) + state[:60] + new(draws.randrange(20))
            case 3:
                state = new(draws.randrange(4)) + state[draws.randrange(3) :][: draws.randint(11, 15)] + new(2)
            case 4:
                state = new(draws.randrange(16)) + footer
            case 5:
                state = draws.sample(state, len(state))
            case 6 if vocabulary > 100:
                long = [other for other in states if len(other) > 290] or [[]]
                state = draws.choice(long)[: draws.choice([20, 42, 43, 60])] + new(draws.choice([258, 280, 300]))
        states.append(state)
    return list(map(tuple, states)), [draws.choice("aab") for _ in states]


@pytest.mark.parametrize("seed", range(12))
def test_the_search_equals_brute_force(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(copies, "_BLOCK", 20)
        monkeypatch.setattr(copies, "_CROWD", 2)
        monkeypatch.setattr(copies, "_RUNS_AT_ONCE", 1000)
        monkeypatch.setattr(words, "_PIECE", 500)
    states, sources = tangle(seed)
    telling = telling_runs(states, sources)
    is_copy = np.array(
        [
            [are_copies(a, b, len(ours & theirs)) for b, theirs in zip(states, telling)]
            for a, ours in zip(states, telling)
        ]
    )
    index = indexed(list(map(" ".join, states)), sources)
    ranks = np.random.default_rng(seed).choice([0, 0, 0, 0, 1, 2] if seed % 3 else [2, 2, 2, 1, 0], len(states))
    is_leak = is_copy & (ranks[:, None] < ranks)
    matches = copies.originals(index, ranks)
    assert (matches != copies.NONE).tolist() == is_leak.any(1).tolist() and 10 < is_leak.any(1).sum() < 110
    assert all(is_leak[state, match] for state, match in enumerate(matches) if match != copies.NONE)
    reaches = is_copy | np.eye(len(states), dtype=bool)
    for _ in range(8):
        reaches = reaches @ reaches
    assert copies.units(index, np.arange(len(states))).tolist() == reaches.argmax(1).tolist()


@pytest.mark.skipif(BANKING is None, reason="it needs Banking77")
def test_exclude_equals_brute_force_on_banking77(tmp_path):
    word = re.compile(r"(?<![\w)])-\d+(?:\.\d+)*|(?:\w|(?<=\d)\.(?=\d))+|[$£€%&+=]|(?<![a-z]{2})[-/*]+(?![a-z]{2})")
    paths = [BANKING / "train.jsonl.gz", BANKING / "test.jsonl.gz"]
    train, test = ([json.loads(line)["state"] for line in gzip.decompress(p.read_bytes()).splitlines()] for p in paths)
    states = [tuple(word.findall(state.lower())) for state in train + test]
    telling = telling_runs(states, ["train"] * len(train) + ["test"] * len(test))
    sides = list(zip(states, map(set, states), telling))
    wanted = [
        state
        for state, (one, bag, ours) in zip(train, sides)
        if any(
            (bag <= other_bag or other_bag <= bag or not ours.isdisjoint(theirs))
            and are_copies(one, other, len(ours & theirs))
            for other, other_bag, theirs in sides[len(train) :]
        )
    ]
    mix(paths[:1], exclude=paths[1], copies=tmp_path / "copies.jsonl")
    assert [json.loads(line)["state"] for line in Path(tmp_path, "copies.jsonl").read_text().splitlines()] == wanted


@pytest.mark.parametrize(
    "one, other",
    [
        ("Top-up failed!", "**TOP  UP** failed"),
        ("it's ＯＫ", "It\u2019s o\u200bk\u2026"),
        ("أين بطاقتي، من فضلك؟", "أين بطاقتي من فضلك"),
        ("मेरा कार्ड कहाँ है।", "मेरा कार्ड कहाँ है"),
        ("Ինչ՞ է սա։", "«Ինչ է սա»"),
        ("我的包裹到现在还没有送到", "你好，我的包裹到现在还没有送到"),
        (":-)", " :-) "),
        ("?!", {"text": "?!"}),
        ("(8+2)*3=x-1", "( 8 + 2 ) * 3 = x \u2212 1"),
        ({"a": "red", "b": "fox"}, {"z": "red", "y": "fox", "x": None}),
        ({"b": "red", "a": ["fox", 1]}, "Red fox 1"),
        ({"a": True, "b": False}, {"b": False, "a": True}),
        ({"passage": text(1, 5), "question": text(2, 4)}, {"query": text(2, 4), "text": text(1, 5)}),
        (text(1, 8), f"{text(2, 30)} <q>{text(1, 8)}</q> {text(3, 400)}"),
        (f"{text(1, 100)} {text(2, 13)} {text(3, 100)}", f"{text(4, 400)} {text(2, 13)}"),
    ],
)
def test_these_are_copies(one, other):
    assert found([one], [other]) == found([other], [one]) == [0]


@pytest.mark.parametrize(
    "states",
    [
        [
            f"What is 8 {operator} 2?"
            for operator in ["+", "-", "*", "/", "^", "%", "<", ">", "<=", "=", "!=", "×", "÷"]
        ],
        [f"What is {sum}?" for sum in ["8+2", "8-2", "-8+2", "8--2", "8.2+2"]],
        ["(8 + 2) * 3", "8 + 2 * 3", "x-y", "x+y", "x/y", "price + cost", "price - cost"],
        ["It costs $5", "It costs €5", "It costs 5%", "I feel 👍", "I feel 👎", "I use C++", "I use C--"],
        [":-)", ":-(", "?!", "...", "", " ", {}],
        [{"a": True, "b": False}, {"a": False, "b": True}, [text(1, 4), text(2, 4)], [text(2, 4), text(1, 4)]],
        [text(1, 7), f"{text(2, 30)} {text(1, 7)}"],
        [f"{text(number, 400)} {text('clause', 30)}" for number in range(5)],
    ],
)
def test_these_differ(states):
    assert copies.units(indexed(states), np.arange(len(states))).tolist() == list(range(len(states)))


def test_templated_copies_are_found():
    cities = [f"city{number}" for number in range(20)]
    states = [f"book a flight from {one} to {other}" for one in cities for other in cities if one != other]
    assert found(states, [state.replace(" to ", " right to ") for state in states]) == list(range(380))


@pytest.mark.parametrize("passages, questions", [(1, 4), (50, 4), (50, 12)])
def test_a_passage_that_several_questions_share_is_no_boilerplate(passages, questions):
    evaluated, states = (
        [f"{text(n // questions, 40)} {text(f'{side}{n}', 9)}" for n in range(passages * questions)] for side in "ab"
    )
    assert found(evaluated, states) == [n - n % questions for n in range(len(states))]


def test_a_footer_empties_no_source_however_large_the_others_are():
    mails = [noul(f"{text(number, 16)} {'same' * (number % 10 == 0)} {text('footer', 30)}") for number in range(14)]
    others = [noul(text(f"other {number}", 3)) for number in range(1000)]
    corpus = mix([{"data": {"train": mails[:10], "test": mails[10:]}}, others])
    assert corpus.num_rows == {"train": 1010, "test": 4}


def leaks(data):
    return [warning for warning in jev_dataset.validate(data).warnings if "split" in warning.cause]


@pytest.mark.filterwarnings("ignore::jev_dataset.JevWarning")
@pytest.mark.parametrize("seed", range(5))
def test_validate_finds_no_leak_in_what_split_and_mix_wrote(seed):
    data = [{**noul(" ".join(state)), "source": source} for state, source in zip(*tangle(seed))]
    given = {"train": data[:90], "validation": data[90:110], "test": data[110:]}
    assert len(leaks(given)) > 10
    assert leaks(jev_dataset.split(data, 0.3, 0.3, seed)) == leaks(jev_dataset.split(data, hold_out="b")) == []
    assert leaks(mix([given])) == leaks(mix([given], max_records=9)) == leaks(mix([data], hold_out="b")) == []


def test_a_copy_leaves_the_earlier_split_and_a_source_that_loses_all_is_named():
    given = {"train": [noul("one"), noul("two"), noul("new")], "validation": [noul("One!")], "test": [noul("one")]}
    with pytest.warns(JevWarning, match=r"Nothing is left of \['a \(validation\)'\]"):
        corpus = mix([{"data": given, "name": "a"}, {"data": [noul("Two?")], "name": "b"}], hold_out="b")
    assert {split: list(rows["state"]) for split, rows in corpus.items()} == {
        "train": ['"new"'],
        "validation": ['"Two?"'],
        "test": ['"one"'],
    }


def test_validate_names_both_copies():
    train = [noul(text(number)) for number in range(1500)]
    warned = leaks({"train": train, "test": [noul("new"), noul(f"Hi! {text(1200).upper()}"), train[3]]})
    assert [(warning.cause, warning.line, warning.detail.rpartition(" ")[2]) for warning in warned] == [
        ("near copy of a state in another split", 2, "1201"),
        ("state shared between splits", 3, "4"),
    ]


def test_what_a_model_takes_for_a_state_it_has_seen_is_a_copy():
    draws = random.Random(0)
    for _ in range(200):
        marks = draws.choices([*"abé8.-*()!=+ß؟我", "xyz", " ", " "], k=12)
        one = "".join(marks) + "x"
        other = unicodedata.normalize("NFD", one.upper()).replace(" ", draws.choice(["  ", "\n", "\t\xa0", "\x85"]))
        assert copy_digest(dumps(one)) == copy_digest(dumps(other)) and found([one], [other]) == [0]


def test_a_long_state_keeps_its_stored_digest_and_takes_a_few_times_its_size():
    state = "".join(random.Random(0).choices(["Ab", "é", " ", "\n\u2003", "\x1f"], k=400_000)) + "x" * 70_000 + " "
    assert copy_digest(dumps(state)) == digest(dumps(" ".join(state.casefold().split())).encode())
    state = dumps("word " * 400_000)
    tracemalloc.start()
    copy_digest(state)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * len(state)
