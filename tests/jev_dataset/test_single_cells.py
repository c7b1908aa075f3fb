"""One odd cell, key or sheet never changes what the rest of a table means, and is never dropped in silence."""

import json
from pathlib import Path

import pytest
import xlsxwriter

import jev_dataset
from jev_dataset import JevError, JevWarning, from_table
from jev_dataset.tables.sheets import Wanted
from jev_dataset.tables.sources import Table
from jev_dataset.tables.writing import write_table


def golds(data):
    questions = [jev_dataset.to_record(row)["questions"] for row in data]
    return [question.get("label", question.get("soft")) for asked in questions for question in asked.values()]


def quiz(options, answers, **settings):
    rows = [{"text": "t", **dict(zip("ABC", row.split(","))), "answer": each} for row, each in zip(options, answers)]
    return golds(from_table(rows, "text", {"answer": {"criteria_columns": list("ABC"), **settings}}))


NUMBERS = ["2,3,1", "3,1,2", "3,2,1"]


@pytest.mark.parametrize(
    "options, answers, wanted",
    [
        (NUMBERS, ["2", "3", "1"], list("AAC")),
        (NUMBERS, ["2", "3", "1.0"], list("AAC")),
        (["2.50,3,1", "3,1,2"], [2.5, "2e0"], list("AC")),
        (["-1,0,1", "+,-,*", "a,b,c", "a,b,c", "1,-1.0,0"], ["-1", "-", "-", "-1", -1], ["A", "B", None, None, "B"]),
        (["x,y,z", "x,y,z", "2,0,1", "x,y,z"], [0, 1, 2, -1], ["A", "B", "C", None]),
    ],
)
def test_a_multiple_choice_label_is_its_option(options, answers, wanted):
    assert quiz(options, answers) == wanted


def test_numbers_that_fit_as_texts_and_as_places_need_start():
    options = ["2,3,9", "1,7,3", "3,2,5"]
    with pytest.raises(JevError, match="`start: text`"):
        quiz(options, [2, 3, 3])
    assert quiz(options, [2, 3, 3], start=1) == list("BCC")
    assert quiz(options, [2, 3, 3], start="text") == list("ACA")
    assert quiz(options, [2, 7, 3]) == list("ABA")
    assert quiz(["1,5,9", "7,2,8"], [1, 2]) == list("AB")  # both readings agree
    with pytest.warns(JevWarning, match="could be places"):
        quiz(NUMBERS, [2, 3, 1])


def test_one_answer_may_stand_in_a_list():
    options = ["x,y,z"] * 3
    for answers in ([[1], [0], []], ["[1]", "[0]", "[]"], [["y"], ["A"], None], ["['B']", "[x]", ""]):
        assert quiz(options, answers) == ["B", "A", None]
    assert quiz(["[1],[0],1"] * 2, ["[0]", [1]]) == ["B", "A"]
    with pytest.raises(JevError, match="line 2.*`type: multi`"):
        quiz(options, [["x"], ["x", "y"]])


def test_one_mistyped_number_does_not_turn_the_others_into_places():
    with pytest.raises(JevError, match="line 3.*'0' is none of its row's options"):
        quiz(["2,3,1", "3,1,2", "3,2,1"], ["2", "1", "0"])
    assert quiz(NUMBERS, ["2", "1", "0"], start=0) == list("CBA")


def test_one_cell_does_not_reverse_a_scale():
    scale = {"rank": {"type": "score", "criteria": [3, 2, 1]}}
    with pytest.warns(JevWarning, match="'1.0' as '1'"):
        assert golds(from_table([{"t": "a", "rank": cell} for cell in ("3", "2", "1.0")], "t", scale)) == [0, 1, 2]
    with pytest.raises(JevError, match="line 3.*'1.5' is none of the levels"):
        from_table([{"t": "a", "rank": cell} for cell in ("3", "2", "1.5")], "t", scale)


@pytest.mark.parametrize("error", ["#DIV/0!", "#VALUE!", "#NAME?", "#N/A", "#REF!"])
@pytest.mark.parametrize("kind, cells, wanted", [("score", "12", [0, 1]), ("choice", "ab", ["a", "b"])])
def test_a_formulas_error_is_an_empty_cell(error, kind, cells, wanted, tmp_path):
    (tmp_path / "t.csv").write_text("text,q\n" + "".join(f"x,{cell}\n" for cell in [*cells, error]))
    with pytest.warns(JevWarning, match="read as empty"):
        data = from_table(tmp_path / "t.csv", "text", {"q": {"type": kind}})
    assert golds(data) == [*wanted, None] and len(data[0]["questions"][0]["options"]) == 2


def rasa(folder, text):
    (folder / "nlu.yml").write_text(text)
    return [(line, row["text"]) for line, row in Table(folder / "nlu.yml", Wanted())]


@pytest.mark.parametrize("style", ["|", ">", ">-"])
@pytest.mark.parametrize("end", ["", "\n", "\n\n- synonym: x\n  examples: |\n    - y\n"])
def test_rasa_examples_stay_apart_wherever_they_start(style, end, tmp_path):
    text = "# a comment\n" * 300 + f"nlu:\n- intent: greet\n  examples: {style}\n    - hi - you\n    - hello{end}"
    assert rasa(tmp_path, text) == [(304, "hi - you"), (305, "hello")]


@pytest.mark.parametrize(
    "block, words",
    [
        ("intent: a\n  example: |\n    - hi", "no `examples`"),
        ("intents: a\n  examples: |\n    - hi", "no `intent`"),
        ("intent: a\n  examples:", "without examples"),
        ("intent: a\n  examples: |\n    - hi\n  examples: |\n    - ho", "twice"),
        ('intent: a\n  examples: "- hi\n    - ho"', "not a list"),
    ],
)
def test_no_rasa_intent_is_dropped(block, words, tmp_path):
    with pytest.raises(JevError, match=f"nlu.yml, line .*{words}"):
        rasa(tmp_path, f"nlu:\n- {block}\n")


def test_an_empty_file_of_a_class_is_named(cli):
    for name, text in {"a/1.txt": "x", "b/2.txt": "y", "b/blank.txt": ""}.items():
        Path("classes", name).parent.mkdir(parents=True, exist_ok=True)
        Path("classes", name).write_text(text)
    assert "blank.txt" in cli("convert", "classes", "-o", "o.jsonl", status=1).err
    assert "blank.txt" in cli("validate", "classes", status=1).out


@pytest.mark.parametrize("sheet, wanted", [(None, "shown"), (1, "shown"), ("old", "old")])
def test_a_hidden_sheet_is_read_only_by_name(sheet, wanted, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        for name in ("old", "shown"):
            page = book.add_worksheet(name)
            page.write_row(0, 0, ["text", "q"])
            page.write_row(1, 0, [name, "yes"])
        page.activate()
        book.get_worksheet_by_name("old").hide()
    assert json.loads(from_table(tmp_path / "t.xlsx", "text", ["q"], sheet=sheet)[0]["state"]) == wanted


def test_an_annotation_is_one_vote():
    def task(*annotations):
        results = [[{"from_name": "q", "type": "choices", "value": {"choices": [c]}} for c in a] for a in annotations]
        return [{"data": {"text": "x"}, "annotations": [{"result": result} for result in results]}]

    assert golds(from_table(task("aaa", "b"), "data.text", ["q"])) == [{"a": 0.5, "b": 0.5}]
    assert golds(from_table(task("ab", "b"), "data.text", {"q": {"type": "multi"}})) == [0.5, 1]
    with pytest.raises(JevError, match="regions with different labels"):
        from_table(task("ab", "b"), "data.text", ["q"])


def test_a_workbook_keeps_awkward_text(tmp_path):
    """Older releases of xlsxwriter and python-calamine change these."""
    texts = ["<r>x</r>", "a_x0041_b", "a\r\nb", "\x01c", "\ufffe"]
    write_table(tmp_path / "t.xlsx", {"text": "text"}, lambda: ({"text": text} for text in texts))
    assert [row["text"] for _, row in Table(tmp_path / "t.xlsx", Wanted(["text"]))] == texts
    with pytest.raises(JevError, match="cannot be stored"):
        write_table(tmp_path / "u.xlsx", {"text": "text"}, lambda: iter([{"text": "_x0041_x0042_"}]))
