"""Other tools' files, and tables in the shapes that people have them in."""

import json
import uuid
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xlsxwriter

import jev_dataset
from jev_dataset import JevError, JevWarning, from_table
from jev_dataset.io import pieces
from jev_dataset.tables.sheets import Wanted
from jev_dataset.tables.sources import Table

from ..support.records import FIXTURES, TICKET, exactly, make_records, read

CASES = [
    case
    for name in ("more-inputs", "corpus-inputs")
    for case in json.loads((FIXTURES / f"{name}.json").read_text())["cases"]
]


def save(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())


def labels(data, name=None):
    asked = [jev_dataset.to_record(row)["questions"] for row in data]
    return [
        {key: each.get("label", each.get("soft")) for key, each in own.items()}
        if name is None
        else own[name].get("label")
        for own in asked
    ]


def gold_of(question):
    if question["soft"]:
        return [weight / sum(question["soft"]) for weight in question["soft"]]
    places = range(len(question["options"]))
    return None if question["label"] is None else [float(place == question["label"]) for place in places]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_cases(case, cli):
    save(case["files"])
    done = cli(*case["run"], status=int("error" in case))
    assert [word for word in case.get("says", case.get("error", [])) if word not in done.out + done.err] == []
    rows = list(jev_dataset.load("out.jsonl", split="train")) if "records" in case else []
    for row, wanted in zip(rows, case.get("records", []), strict=True):
        assert json.loads(row["state"]) == wanted["state"]
        assert [question["name"] for question in row["questions"]] == list(wanted["questions"])
        for question, asked in zip(row["questions"], wanted["questions"].values()):
            is_score = question["type"] == "score"
            options = list(map(json.loads, question["descriptions"])) if is_score else question["options"]
            assert asked["options"] in (options, question["options"])
            assert gold_of(question) == (asked["gold"] and pytest.approx(asked["gold"]))
    asked = json.dumps([jev_dataset.to_record(row)["questions"] for row in rows], ensure_ascii=False)
    assert all(text in asked or text in Path("out.jsonl").read_text() for text in case.get("holds", []))


def test_fasttext_and_folders_have_class_names(cli):
    save(
        {
            "a.train": b"\xef\xbb\xbf__label__2 good\r\n\nbad __label__1\n",
            "m.txt": "__label__a __label__b x\n__label__b y\n",
        }
    )
    assert labels(jev_dataset.load("a.train", split="train"), "label") == ["2", "1"]
    assert labels(jev_dataset.load("m.txt", split="train")) == [
        {"label.a": True, "label.b": True},
        {"label.a": False, "label.b": True},
    ]
    save(
        {f"d/{split}/{name}/{name}.txt": f"{split} {name}\r\n" for split in ("train", "test") for name in "01"}
        | {"d/README": "Hi"}
    )
    found = jev_dataset.load("d")
    assert labels(found["test"], "label") == ["0", "1"] and jev_dataset.to_record(found["test"][1])["state"] == "test 1"


def test_rasa_examples_with_metadata_and_roles(cli):
    examples = '- intent: go\n  examples:\n  - text: |\n      to [Rome]{"entity": "city"}\n    metadata: {a: b}\n'
    save(
        {
            "n.yml": f"nlu:\n{examples}- intent: no\n  examples: |\n    - never\n",
            "bad.yml": "nlu:\n- intent: a\n  examples: |\n    - x\n    y\n",
        }
    )
    assert [(each["state"], each["questions"]["intent"]["label"]) for each in read("n.yml")] == [
        ("to Rome", "go"),
        ("never", "no"),
    ]
    with pytest.raises(JevError, match="line 5: example without a dash"):
        read("bad.yml")


def test_several_lists_under_keys_need_a_choice(cli):
    save(
        {
            "t.json": json.dumps(
                {"a": {"rows": [{"t": "x", "q": "p"}]}, "b": [{"t": "y", "q": "r"}, {"t": "z", "q": "s"}]}
            )
        }
    )
    with pytest.raises(JevError, match=r"\['a.rows', 'b'\] with `rows`"):
        from_table("t.json", "t", ["q"])
    assert labels(from_table("t.json", "t", ["q"], rows="b"), "q") == ["r", "s"]


def test_label_studio_annotators_vote():
    def annotation(choice, **more):
        return {"result": [{"from_name": "desk", "type": "choices", "value": {"choices": [choice]}}], **more}

    task = {
        "data": {"text": "x"},
        "annotations": [annotation("a"), annotation("b"), annotation("c", was_cancelled=True)],
    }
    assert labels(from_table([task], "data.text", ["desk"])) == [{"desk": {"a": 0.5, "b": 0.5}}]


def test_a_column_for_each_class():
    frame = pd.DataFrame({"t": list("xyz"), "a": [1, 1, None], "b": [0, 1, None]})
    found = labels(from_table(frame, "t", {"q": {"type": "multi", "columns": ["a", "b"]}}))
    assert found == [{"q.a": True, "q.b": False}, {"q.a": True, "q.b": True}, {"q.a": None, "q.b": None}]
    with pytest.warns(JevWarning, match="read as raters"):
        from_table(frame, "t", {"q": {"type": "choice", "columns": ["a", "b"]}})
    with pytest.warns(JevWarning, match="about 1.*neither 0 nor 1"):
        from_table(frame.assign(a=["1", "about 1", "0"]), "t", {"q": {"type": "choice", "columns": ["a", "b"]}})


@pytest.mark.parametrize(
    "options, cells, settings",
    [
        (["red", "blue"], [0, 1], {}),
        (["red", "blue"], ["1", "2"], {}),
        (["red", "blue"], ["a", "B"], {}),
        (["1", "0"], ["1", "0"], {}),
        ("['red', 'blue']", ["red", "blue"], {}),
        ({"text": ["red", "blue"], "label": ["1", "2"]}, ["1", "blue"], {}),
        (["7", "0", "1"], [0, 1], {"start": 0}),
    ],
)
def test_a_label_among_a_rows_own_options(options, cells, settings):
    rows = [{"t": "x", "o": options, "q": cell} for cell in [*cells, None]]
    found = from_table(rows, "t", {"q": {"criteria_column": "o", **settings}})
    assert [row["questions"][0]["label"] for row in found] == [0, 1, None]


def test_a_label_that_could_be_two_options_is_refused():
    with pytest.raises(JevError, match="which number is the first option"):
        from_table([{"t": "x", "o": ["a", "b"], "q": 1}], "t", {"q": {"criteria_column": "o"}})
    with pytest.raises(JevError, match="ambiguous label"):
        from_table([{"t": "x", "o": ["B", "A"], "q": "A"}], "t", {"q": {"criteria_column": "o"}})


@pytest.mark.parametrize("other", ["shipping.", "shipping .", "shipping!", "SHIPPING", "ship ping"])
@pytest.mark.parametrize("dtype", ["object", "category"])
def test_options_that_look_alike_are_warned_of(other, dtype):
    with pytest.warns(JevWarning, match="differ"):
        from_table(
            pd.DataFrame({"t": list("xyz"), "q": pd.Series(["shipping", "shipping", other], dtype=dtype)}), "t", ["q"]
        )


def test_a_frame_reads_as_its_csv_file(cli):
    save({"t.csv": "a,b,note,tags,lists,team\nx,,,p;q,['p'],one\ny,z,hi,,,\nw,v,,p,[],two\n"})
    asked = {"tags": {"separator": ";"}, "lists": None, "team": None}
    from_file, from_frame = (from_table(each, ["a", "b"], asked) for each in ("t.csv", pd.read_csv("t.csv")))
    assert list(from_file) == list(from_frame)
    assert labels(from_file)[1] == {"tags.p": False, "tags.q": False, "lists.p": None, "team": None}


def test_unused_columns_block_nothing(cli):
    odd = {"u": uuid.UUID(int=1), "i": -np.inf, "b": b"\xff", "s": {1}, "m": {1: 2}}
    (record,) = map(
        jev_dataset.to_record, from_table([{"t": np.str_("x"), "q": "a", **odd}], "t", {"q": {"criteria": ["a", "b"]}})
    )
    assert [record[name] for name in odd] == [str(odd["u"]), "-inf", "/w==", [1], {"1": 2}]
    save(
        {
            "t.jsonl": '{"t": "x", "q": "a", "w": Infinity}\n{"t": "y", "q": "b", "w": NaN}\n',
            "t.csv": "n,t,n,q\n1,x,2,a\n3,y,4,b\n",
        }
    )
    assert labels(from_table("t.jsonl", "t", ["q"]), "q") == labels(from_table("t.csv", "t", ["q"]), "q") == ["a", "b"]
    assert read([{"state": np.str_("x"), "n": np.int64(1), "questions": {np.str_("q"): {"type": "noul"}}}])[0]["n"] == 1


def test_narrow_and_sparse_sheets(cli):
    save({"t.csv": "text\nText\nhello\n"})
    assert len(list(Table("t.csv", Wanted(["text"])))) == 2
    with xlsxwriter.Workbook("t.xlsx") as book:
        sheet = book.add_worksheet()
        for line, row in [(2, ["t", "q"]), (3, ["x", "a"]), (5, ["y", "b"]), (20_000, [" "])]:
            sheet.write_row(line, 1, row)
    assert list(Table("t.xlsx", Wanted(["t"]))) == [(4, {"t": "x", "q": "a"}), (6, {"t": "y", "q": "b"})]


def test_stored_parquet_is_read_by_column(cli, monkeypatch):
    records = [TICKET, *make_records(30)]
    jev_dataset.save(records, "a.parquet")
    monkeypatch.setattr(pieces, "row_by_row", None)
    jev_dataset.save("a.parquet", "b.jsonl")
    assert exactly(read("b.jsonl")) == exactly(read(records)) and jev_dataset.validate("a.parquet").valid == 31


def test_copies_and_groups_stay_on_one_side():
    texts = [spelled for n in range(150) for spelled in (f"my text {n}", f"My  TEXT {n} ")]
    rows = [{"t": text, "q": "a", "Group_ID": " " if n % 4 else None, "who": n // 10} for n, text in enumerate(texts)]
    asked = {"state": "t", "questions": {"q": {"criteria": ["a", "b"]}}}

    def sides(data, key, **settings):
        found = jev_dataset.split(data, 0.3, 0.3, questions=asked | settings)
        every = [{key(jev_dataset.to_record(row)) for row in part} for part in found.values()]
        return len(every), sum(map(len, every))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert sides(rows, lambda record: record["state"].split()[-1]) == (3, 150)
        assert sides(rows, lambda record: record["who"], group="who") == (3, 30)
        assert sides([{**row, "Group_ID": row["who"]} for row in rows], lambda record: record["who"]) == (3, 30)
    with pytest.raises(JevError, match="no such column"):
        sides(rows, str, group="whom")
    with pytest.warns(JevWarning, match="miss their shares"):
        sides(rows + rows[:1] * 900, str)
