"""`mix` builds one corpus from many sources, and finds near copies."""

import random
from collections import Counter
from pathlib import Path

import pytest

import jev_dataset
import processors
from jev_dataset import JevError, mix
from jev_dataset.analysis.copies import NONE, CopyIndex
from jev_dataset.analysis.words import words_of
from jev_dataset.records.values import dumps

from ..support.records import noul, write

TEAMS = ["billing", "shipping", "account", "returns"]


def text(seed, words=20):
    draws = random.Random(seed)
    return " ".join(f"w{draws.randrange(5000)}" for _ in range(words))


def records(name, count):
    asked = {"type": "choice", "instructions": "Which team?", "criteria": dict.fromkeys(TEAMS)}
    return [
        {"id": f"{name}{n}", "state": text(f"{name}{n}"), "questions": {"team": {**asked, "label": TEAMS[n % 4]}}}
        for n in range(count)
    ]


def source(name, count, **settings):
    return {"data": records(name, count), "name": name, **settings}


def plain(data):
    return list(map(jev_dataset.to_record, data))


def copies(indexed, states):
    index = CopyIndex(words_of(list(map(dumps, indexed))))
    return index.search([words_of(list(map(dumps, part))) for part in (states[:1], states[1:])]).tolist()


def test_nothing_is_lost_and_the_report_adds_up():
    repeats = [{**record, "id": "other", "source": "old"} for record in records("a", 5)]
    other_label = {**records("a", 1)[0], "questions": records("a", 2)[1]["questions"]}
    second = {"data": [*records("b", 40), *repeats, other_label], "name": "b", "max_records": 30, "licence": "MIT"}
    corpus = mix([source("a", 20), second], exclude=records("b", 3))
    assert [list(row.values()) for row in corpus.report.to_dict()["sources"]] == [
        ["a", "train", None, 20, 0, 0, 0, 20],
        ["b", "train", "MIT", 46, 3, 5, 8, 30],
    ]
    kept = sorted(plain(corpus["train"].filter(lambda row: row["source"] == "a")), key=lambda row: int(row["id"][1:]))
    assert kept == [{**record, "source": "a"} for record in records("a", 20)]
    assert len(set(corpus["train"]["source"][:10])) == 2


def test_a_records_own_source_is_kept():
    own = [{**record, "source": "old"} for record in records("a", 2)]
    assert plain(mix([{"data": own[:1], "name": "new"}])["train"]) == [
        own[0] | {"source": "new", "original_source": "old"}
    ]
    assert sorted(mix([[*own, *records("b", 1)]])["train"]["source"]) == ["old", "old", "source 1"]


@pytest.mark.parametrize(
    "settings, wanted",
    [
        ({"max_records": 50}, [50, 50, 25]),
        ({"balance": "sqrt"}, [100, 50, 25]),
        ({"balance": "sqrt", "size": 70}, [40, 20, 10]),
        ({"balance": "sqrt", "size": 325}, [200, 100, 25]),
        ({"size": 105}, [80, 20, 5]),
    ],
)
def test_balance(settings, wanted):
    counts = Counter(mix([source("a", 400), source("b", 100), source("c", 25)], **settings)["train"]["source"])
    assert [counts[name] for name in "abc"] == wanted


def test_the_seed_alone_decides(tmp_path):
    files = [write(tmp_path / f"{name}.jsonl", records(name, 60)) for name in "ab"]
    settings = {"max_records": 30, "derive_nouls": 0.5}
    first, second, other = (
        list(mix(files, seed=seed, num_proc=processes, **settings)["train"])
        for seed, processes in [(1, 2), (1, None), (2, None)]
    )
    assert first == second and {row["id"] for row in first} != {row["id"] for row in other}


def test_held_out_sources_and_a_sources_own_splits():
    parts = {"train": records("a", 9), "validation_matched": records("v", 2), "test": records("a", 3)}
    corpus = mix([{"data": parts, "name": "a"}, source("b", 4)], hold_out=["b"])
    counts = {split: dict(Counter(rows["source"])) for split, rows in corpus.items()}
    assert counts == {"train": {"a": 6}, "validation": {"a": 2, "b": 4}, "test": {"a": 3}}


def test_wordings_and_derived_nouls():
    wordings = {"team": ["Who takes it?", "{instructions} Pick one."]}
    corpus = mix([source("a", 800, wordings=wordings), source("b", 20)], derive_nouls=0.5, hold_out="b")
    asked = [record["questions"] for record in plain(corpus["train"])]
    used = Counter(questions["team"]["instructions"] for questions in asked)
    assert set(used) == {"Who takes it?", "Which team? Pick one."} and min(used.values()) > 340
    pairs = [(questions["team"], questions["team.noul"]) for questions in asked if len(questions) > 1]
    assert 340 < len(pairs) < 460 and 0.42 < sum(derived["label"] for _, derived in pairs) / len(pairs) < 0.58
    for choice, derived in pairs:
        (named,) = [team for team in TEAMS if team in derived["instructions"]]
        assert derived["label"] == (named == choice["label"])
    assert all(len(row["questions"]) == 1 for row in corpus["validation"])


@pytest.mark.parametrize(
    "sources, settings, cause",
    [
        ([source("a", 2, max_record=1)], {}, "unknown setting"),
        ([source("a", 2, max_records=0)], {}, "max_records"),
        ([source("a", 2), source("a", 3)], {}, "two sources"),
        ([source("a", 2)], {"hold_out": ["b"]}, "no such source"),
        ([source("a", 2, wordings={"tem": ["x"]})], {}, "no record asks"),
        ([source("a", 2)], {"exclude": records("a", 2)}, "nothing was kept"),
    ],
)
def test_mistakes_are_refused(sources, settings, cause):
    with pytest.raises(JevError, match=cause):
        mix(sources, **settings)


@pytest.mark.parametrize("words", [4, 9, 15, 80])
def test_case_spacing_and_added_words_hide_no_copy(words):
    originals = [text(number, words) for number in range(50)]
    draws = random.Random(0)
    disguised = []
    for original in originals:
        parts = original.upper().split()
        for added in ["please", "do", "help"]:
            parts.insert(draws.randrange(len(parts) + 1), added)
        disguised.append(" \n ".join(parts) + "!")
    others = [text(-1 - number, words) + " x" for number in range(50)]
    assert copies(originals, disguised) == copies(disguised, originals) == list(range(50))
    assert copies(originals, [{"body": state} for state in originals]) == list(range(50))
    assert copies(originals, [text(f"other {state}", words) for state in others]) == [NONE] * 50


def test_a_shared_run_is_a_copy_unless_it_is_boilerplate():
    footer = text("footer", 30)
    indexed = [f"{text(1, 16)} same {footer}", "我的包裹到现在还没有送到", "?!"]
    states = [f"{text(-number, 16)} {'same' * (number == 2)} {footer}" for number in range(2, 40)]
    states += [
        f"{text('a', 40)} {text(1, 13)} {text('b', 40)}",
        f"{text('a', 40)} {text(1, 12)} x",
        "你好，我的包裹到现在还没有送到",
        "...",
    ]
    assert copies(indexed, states) == [*[NONE] * 38, 0, NONE, 1, NONE]


def test_validate_finds_near_copies_across_splits():
    train = [noul(text(number)) for number in range(1500)]
    found = jev_dataset.validate({"train": train, "test": [noul("new"), noul(f"Hi! {text(1200).upper()}"), train[3]]})
    warned = [(warning.cause, warning.line, warning.detail.rpartition(" ")[2]) for warning in found.warnings]
    assert sorted(warned) == [
        ("near copy of a state in another split", 2, "1201"),
        ("state shared between splits", 3, "4"),
    ]


def test_the_command_writes_a_corpus_that_pushes_with_its_licences(cli):
    Path("work").mkdir()
    write("work/a.jsonl", records("a", 8))
    Path("work/t.csv").write_text("text,team\nLate again,post\nNo cash,bank\n")
    table = "{data: t.csv, name: '<b>|', licence: CC0-1.0, state: text, questions: {team: 'Which desk?'}}"
    Path("work/corpus.yaml").write_text(f"sources:\n  - {{data: a.jsonl, max_records: 5}}\n  - {table}\nseed: 3\n")
    report = cli("mix", "work/corpus.yaml", "-o", "corpus", "--hold-out", "<b>|", "--json").json
    assert [(row["source"], row["split"], row["kept"]) for row in report["sources"]] == [
        ("a", "train", 5),
        ("<b>|", "validation", 2),
    ]
    assert jev_dataset.load("corpus").num_rows == {"train": 5, "validation": 2}
    cli("push", "corpus", "org/name", "--dry-run", "hub")
    jev_dataset.push(jev_dataset.map(mix("work/corpus.yaml", hold_out=["<b>|"]), dict), "org/name", dry_run="edited")
    for folder in ("hub", "edited"):
        assert "| `<b>\\|` | validation | `CC0-1.0` | 2 | 0 | 0 | 0 | 2 |" in Path(folder, "README.md").read_text()
    assert "not an empty folder" in cli("mix", "work/corpus.yaml", "-o", "corpus", status=1).err


def test_train_takes_the_same_sources(tmp_path):
    sources = [source("a", 30, max_records=4, weight=1), source("b", 3, weight=1)]
    run = processors.train(source=sources, backbone="tiny", output_dir=tmp_path, max_steps=1, save_strategy="no")
    assert len(run.predictor.trained_on) == 7 and run.record["data"] == ["a", "b"]
