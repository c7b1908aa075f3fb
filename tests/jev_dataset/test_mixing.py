"""`mix` builds one corpus from many sources. `test_copies.py` has its near copies."""

import json
import random
from collections import Counter
from pathlib import Path

import datasets
import pytest

import jev_dataset
import processors
from jev_dataset import JevError, mix
from jev_dataset.io.report import MixReport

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


def kept(corpus):
    return {counts.source: counts.kept for counts in corpus.report.sources}


def test_sources_of_one_name_stay_apart(tmp_path):
    for folder, name, count in [("a", "train.jsonl", 30), ("b", "train.jsonl", 100), ("b", "train.v2.jsonl", 7)]:
        (tmp_path / folder).mkdir(exist_ok=True)
        write(tmp_path / folder / name, records(folder + name, count))
    first = {"data": tmp_path / "a/train.jsonl", "max_records": 5}
    assert kept(mix([first, tmp_path / "b/train.jsonl"])) == {"a/train": 5, "b/train": 100}
    found = mix([first, *sorted(tmp_path.glob("b/*")), source("train", 9)], max_records=8)
    assert kept(found) == {"a/train": 5, "train 2": 8, "train 3": 7, "train": 8}


def test_a_sources_cap_spares_another_whose_records_name_the_same_source():
    one, other = ([{**record, "source": "web"} for record in records(name, 40)] for name in "ab")
    assert kept(mix([{"data": one, "max_records": 5}, other])) == {"web": 45}
    assert kept(mix([{"data": one, "max_records": 30}, other], max_records=10)) == {"web": 40}


def test_a_size_is_shared_among_many_sources():
    sizes = [1 + number % 9 for number in range(400)]
    data = [{**noul(f"{name}x{n}"), "source": str(name)} for name, size in enumerate(sizes) for n in range(size)]
    counts = kept(mix([data], size=1500, balance="sqrt"))
    scale = next(step / 1000 for step in range(3000) if sum(min(n, step / 1000 * n**0.5) for n in sizes) >= 1500)
    assert sum(counts.values()) == 1500
    assert all(abs(counts[str(name)] - min(n, scale * n**0.5)) < 1.01 for name, n in enumerate(sizes))


def test_wordings_tell_tasks_apart_before_repeats_go():
    data = records("a", 20) * 2
    asks = {"a": ["Who takes it?", "Who is in charge?"], "b": ["Who caused it?"], "c": ["Who caused it?"]}
    corpus = mix([{"data": data, "name": name, "wordings": {"team": texts}} for name, texts in asks.items()])
    assert kept(corpus) == {"a": 20, "b": 20, "c": 0}


@pytest.mark.parametrize("state", ["text", ["text", "who"]])
def test_a_wording_is_filled_from_the_row_but_never_from_its_label(state):
    rows = [{"text": f"Row {n}", "who": f"Ann{n}", "claim": f"c{n}", "ok": n % 2, "at": {"day": n}} for n in range(4)]
    table = {"data": rows, "state": state, "questions": {"ok": "Is {claim} so?"}, "max_records": 4}
    corpus = mix([table | {"wordings": {"ok": ["{who} says {claim} of {text} on {at.day} {1, 2}: {instructions}"]}}])
    asked = sorted(record["questions"]["ok"]["instructions"] for record in plain(corpus["train"]))
    assert asked == [f"Ann{n} says c{n} of Row {n} on {n} {{1, 2}}: Is c{n} so?" for n in range(4)]
    for wording in ("Is it {ok}?", "Is it {clam}?"):
        with pytest.raises(JevError, match="`wordings` has"):
            mix([table | {"wordings": {"ok": [wording]}}])


def choice(state, **fields):
    return {"state": state, "questions": {"q": {"type": "choice", "criteria": ["a", "b"], "label": "a", **fields}}}


def test_weights_count_among_repeats_and_pass_to_derived_nouls():
    data = [choice("s", weight=0), choice("s"), choice("s", weight=1), choice("s", weight=2.5, soft=[3, 1])]
    corpus = mix([[*data, choice("s", weight=0.0)]], derive_nouls=1)
    weights = [[asked.get("weight", 1) for asked in record["questions"].values()] for record in plain(corpus["train"])]
    assert sorted(weights) == [[0, 0], [1, 1], [2.5, 2.5]]
    assert list(jev_dataset.load(plain(corpus["train"]))["train"]) == list(corpus["train"])


@pytest.mark.parametrize("gold, share", [({"label": "C"}, True), ({"label": None, "soft": [2, 1, 1]}, 0.75)])
def test_options_of_one_text_are_one_answer(gold, share):
    data = [choice(f"s{n}", criteria={"A": "a cat", "B": "a dog", "C": "A cat."}, **gold) for n in range(30)]
    derived = [record["questions"]["q.noul"] for record in plain(mix([data], derive_nouls=1)["train"])]
    assert {(asked["instructions"], asked.get("label", asked.get("soft"))) for asked in derived} == {
        ('Is the answer "A or C: a cat"?', share),
        ('Is the answer "B: a dog"?', 1 - share),
    }


def test_only_what_is_kept_reaches_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    path = write(tmp_path / "a.jsonl", records("a", 3000))
    corpus = mix([path], max_records=10, exclude=records("a", 1500))
    assert len(corpus["train"]) == 10 and all(int(name[1:]) >= 1500 for name in corpus["train"]["id"])
    assert sum(file.stat().st_size for file in tmp_path.glob("cache/**/*")) < Path(path).stat().st_size / 20


def test_a_stream_that_changes_between_two_passes_is_refused():
    class Changing(list):
        def __iter__(self):
            self.reverse()
            return super().__iter__()

    with pytest.raises(JevError, match="data that changes"):
        mix([{"data": Changing(records("a", 9)), "max_records": 3}])


def licences(data):
    return {(counts.source, counts.licence) for counts in MixReport.of(data).sources}


def test_licences_travel_with_the_records(tmp_path):
    corpus = mix([source("a", 40, licence="MIT"), source("b", 9, licence="CC0"), source("c", 9)], tmp_path / "corpus")
    train = corpus["train"]
    stream = corpus.report.attach(train.to_iterable_dataset())
    jev_dataset.split(tmp_path / "corpus", output=tmp_path / "parts")
    corpus.save_to_disk(tmp_path / "saved")
    for data in [
        corpus.filter(lambda row: row["source"] != "c").shuffle(0).map(lambda row: {"note": 1}),
        train.select([3, 1]).flatten_indices(),
        train.train_test_split(0.5),
        stream.filter(bool),
        *(jev_dataset.map(given, dict) for given in (corpus, train.select([]), stream)),
        jev_dataset.map(tmp_path / "corpus", dict),
        jev_dataset.split(corpus),
        jev_dataset.load(tmp_path / "parts"),
        *(mix([given]) for given in (corpus, tmp_path / "corpus/train.parquet", tmp_path / "saved")),
    ]:
        assert licences(data) == {("a", "MIT"), ("b", "CC0"), ("c", None)}
    joined = datasets.concatenate_datasets([train, mix([source("d", 3, licence="BSD")])["train"]])
    assert licences(mix([{"data": joined, "licence": "own"}])) == {
        ("a", "MIT"),
        ("b", "CC0"),
        ("c", "own"),
        ("d", "BSD"),
    }
    renamed = mix([{"data": corpus, "name": "all"}])
    assert [(counts.licence, counts.kept) for counts in renamed.report.sources if counts.licence == "CC0"] == [
        ("CC0", 9)
    ]
    ((_, licence),) = licences(mix([renamed]))
    assert set(licence.split("; ")) == {"MIT", "CC0", "not stated"}


def test_reports_are_merged_and_attached():
    first = mix([source("a", 4, licence="MIT"), source("b", 2)]).report
    merged = MixReport.merged([first, None, mix([source("a", 9, licence="MIT", max_records=3)]).report])
    assert [list(row.values()) for row in merged.to_dict()["sources"]] == [
        ["a", "train", "MIT", 13, 0, 0, 6, 7],
        ["b", "train", None, 2, 0, 0, 0, 2],
    ]
    data = jev_dataset.load(records("a", 2))
    data["train"].info.description = "Our own words."
    assert MixReport.of(data) is None and MixReport.of(merged.attach(first.attach(data))) == merged
    assert data["train"].info.description.startswith("Our own words.") and first.sources[0].read == 4


def test_each_excluded_record_is_listed_beside_its_match(cli):
    write("suite.jsonl", [{"id": "s1", **noul("Where is my card?")}])
    Path("a").mkdir()
    write("a/train.jsonl", [noul("New"), {"id": 7, **noul("so where is my CARD")}, noul({"text": "Late again!"})])
    write("a/test.jsonl", [noul("late again")])
    Path("corpus.yaml").write_text("sources: [{data: a, max_records: 1}]\nexclude: suite.jsonl\n")
    cli("mix", "corpus.yaml", "-o", "corpus", "--copies", "copies.jsonl")
    assert [list(json.loads(line).values()) for line in Path("copies.jsonl").read_text().splitlines()] == [
        ["a", "train", 7, "so where is my CARD", "suite", "train", "s1", "Where is my card?"],
        ["a", "train", None, {"text": "Late again!"}, "a", "test", None, "late again"],
    ]
    for path in ("suite.jsonl", "a/test.jsonl", "corpus.yaml"):
        assert "also an input" in cli("mix", "corpus.yaml", "-o", "other", "--copies", path, status=1).err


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
