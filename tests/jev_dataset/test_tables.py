import datasets
import pandas as pd
import pytest

import jev_dataset
from jev_dataset import JevError, from_table

from ..support.records import read

CSV = 'id,text,team,angry,stars\n007,NA,post,yes,1\n008,"late, again\nand ""lost""",bank,no,3\n009,fine,,,\n'
QUESTIONS = {"team": "Who?", "angry": "Angry?", "stars": "Stars?"}
ASKED = {
    "team": {"type": "choice", "instructions": "Who?", "criteria": {"bank": None, "post": None}},
    "angry": {"type": "noul", "instructions": "Angry?"},
    "stars": {"type": "score", "instructions": "Stars?", "criteria": ["1", "2", "3"]},
}


def labelled(*labels):
    return {name: {**question, "label": label} for (name, question), label in zip(ASKED.items(), labels)}


WANTED = [
    {"id": "007", "state": "NA", "questions": labelled("post", True, 0)},
    {"id": "008", "state": 'late, again\nand "lost"', "questions": labelled("bank", False, 2)},
    {"id": "009", "state": "fine", "questions": ASKED},
]


def records(table, state="text", questions=QUESTIONS):
    return [jev_dataset.to_record(row) for row in from_table(table, state=state, questions=questions)]


def sheet(tmp_path, text):
    (tmp_path / "table.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return tmp_path / "table.csv"


def other_delimiter(mark):
    return CSV.replace(",", mark).replace(f"late{mark}", "late,")


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n"),
        "sep=;\n" + other_delimiter(";"),
        other_delimiter("\t"),
        "Tickets, March,,,\n,,,,\n" + CSV + ",,,,\n\n",
        CSV.replace("text,team", " Text , TEAM"),
        CSV.replace("009", "id,text,team,angry,stars\n009"),
        CSV.replace("yes,1", " TRUE ,1.0"),
        CSV.replace("yes,1", "yes,1.00E+00").replace("no,3", "no,\uff13"),
        CSV.replace(",", ", ").replace("late,  ", "late, "),
    ],
)
def test_a_spreadsheet_export_reads_like_a_clean_file(text, tmp_path):
    assert records(sheet(tmp_path, text)) == WANTED


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CSV.replace("team", "desk"), r"no such column: \['team'\].*'desk'"),
        (CSV.replace("id,", "team,"), "line 1: column named twice"),
        (CSV.replace("fine", "fine, thanks").replace(",,,\n", ",,,2\n"), "line 5: row does not match the header"),
        (CSV + "Total: 3\n", "line 6: row does not match the header"),
        (CSV.replace("fine", '"fine'), "line 5: broken CSV"),
        (CSV.replace("fine", "café").encode("cp1252"), "line 5: bytes that are not UTF-8"),
        (CSV.replace("fine,,,", "fine,,,N/A"), "line 5, question 'stars': ambiguous column: 'N/A'"),
        (CSV.replace("fine,,,", 'fine,,,"2,5"'), "ambiguous column: '2,5'"),
        (CSV.replace("fine,,,", "fine,Post,,"), "ambiguous label: 'Post'"),
        (CSV.replace("fine,,,", "fine,post.,,"), "ambiguous label: 'post.'"),
        (CSV.replace("post", "é").replace("bank", "e\u0301"), "ambiguous label"),
        (CSV.replace("fine", ""), "line 5: no state"),
    ],
)
def test_an_ambiguous_export_is_refused_with_its_cause(text, words, tmp_path):
    with pytest.raises(JevError, match=f"table.csv.*{words}"):
        records(sheet(tmp_path, text))


def test_a_data_frame_with_gaps():
    columns = {
        "id": ["007", "008", "009"],
        "text": [record["state"] for record in WANTED],
        "team": ["post", "bank", None],
    }
    assert records(pd.DataFrame({**columns, "angry": [True, False, None], "stars": [1, 3, None]})) == WANTED


def test_class_labels_and_multi_labels():
    names = datasets.ClassLabel(names=["z", "a"])
    features = datasets.Features(
        text=datasets.Value("string"), n=datasets.Value("int8"), one=names, many=datasets.List(names)
    )
    table = datasets.Dataset.from_dict({"text": ["x", "y"], "n": [1, 2], "one": [1, -1], "many": [[0], []]}, features)
    first, second = records(table, ["text", "n"], {"one": None, "many": "About {label}?"})
    assert first["state"] == {"text": "x", "n": 1}
    assert first["questions"] == {
        "one": {"type": "choice", "instructions": "one", "criteria": {"z": None, "a": None}, "label": "a"},
        "many.z": {"type": "noul", "instructions": "About z?", "label": True},
        "many.a": {"type": "noul", "instructions": "About a?", "label": False},
    }
    assert [question.get("label") for question in second["questions"].values()] == [None, False, False]


def test_raters_become_soft_and_codes_stay_names():
    rows = [
        {"text": "x", "a": "1", "b": "3", "c": "", "code": "007"},
        {"text": "y", "a": "2", "b": "2.5", "c": "2", "code": "010"},
    ]
    first, second = records(
        rows, questions={"r": {"columns": ["a", "b", "c"], "criteria": ["bad", "ok", "good"]}, "code": "?"}
    )
    assert first["questions"]["r"]["soft"] == [0.5, 0, 0.5]
    assert second["questions"]["r"]["soft"] == pytest.approx([0, 2.5 / 3, 0.5 / 3])
    assert first["questions"]["code"]["label"] == "007"


def test_a_scale_that_could_start_at_0_or_1_needs_start():
    rows, scale = [{"text": "x", "r": 1}, {"text": "y", "r": 2}], {"criteria": ["bad", "ok", "good"]}
    with pytest.raises(JevError, match="give `start`"):
        records(rows, questions={"r": scale})
    assert records(rows, questions={"r": {**scale, "start": 1}})[0]["questions"]["r"]["label"] == 0


def test_splits_share_their_options():
    made = from_table({"train": [{"text": "x", "t": "a"}], "test": [{"text": "y", "t": "b"}]}, "text", ["t"])
    assert made["test"][0]["questions"][0]["options"] == made["train"][0]["questions"][0]["options"] == ["a", "b"]


def test_convert_keeps_yaml_words_as_text(cli, tmp_path):
    (tmp_path / "q.yaml").write_text(
        "state: text\nquestions:\n  land:\n    type: choice\n    criteria: {no: Norway, 007: null}\n"
    )
    cli("convert", sheet(tmp_path, "text;land\nx;no\n"), "--questions", "q.yaml", "-o", "out.jsonl")
    assert read("out.jsonl")[0]["questions"]["land"] == {
        "type": "choice",
        "instructions": "land",
        "criteria": {"no": "Norway", "007": None},
        "label": "no",
    }
