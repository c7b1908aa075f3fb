import gzip
import json
import warnings
import zipfile

import datasets
import numpy as np
import pandas as pd
import pytest
import xlsxwriter

import jev_dataset
from jev_dataset import JevError, JevWarning, from_table

from ..support.records import read, write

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
        "\ufeff" + CSV.replace("\n", "\r\n").replace("again\r", "again"),
        CSV.replace("fine,,,", "fine,,n/a,#N/A"),
        CSV.replace("yes,1", "Yes.,1"),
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
        (CSV.replace("fine,,,", "fine,,,good"), "line 5, question 'stars': ambiguous column: 'good'"),
        (CSV.replace("fine,,,", 'fine,,,"2,5"'), "ambiguous column: '2,5'"),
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


def golds(cells, spec=None, **options):
    """What each cell becomes: the label or soft of its one question, or a list of them for a multi-label one."""
    table = cells if not isinstance(cells, list) else [{"text": "x", "q": cell} for cell in cells]
    found = [jev_dataset.to_record(row)["questions"] for row in from_table(table, "text", {"q": spec}, **options)]
    given = [[question.get("soft", question.get("label")) for question in asked.values()] for asked in found]
    return [labels[0] if "q" in asked else labels for asked, labels in zip(found, given)]


CHOICE, MULTI = ({"type": kind, "criteria": ["red", "green", "blue"]} for kind in ("choice", "multi"))
T, F = True, False


@pytest.mark.parametrize(
    ("cells", "spec", "wanted"),
    [
        ([0, "1", "2.0", -1, "NaN"], CHOICE, ["red", "green", "blue", None, None]),
        ([1, 3], CHOICE, ["red", "blue"]),
        ([1, 2, "blue"], {**CHOICE, "start": 1}, ["red", "green", "blue"]),
        ([1, 0], {"criteria": {"red": "warm", "blue": None}}, ["blue", "red"]),
        ([2, 1], {"type": "choice", "criteria": ["1", "2", "3"]}, ["2", "1"]),
        (["0|2", "1", "", "-1"], {**MULTI, "separator": "|"}, [[T, F, T], [F, T, F], [F, F, F], [None] * 3]),
        ([[0, 2], [1], []], MULTI, [[T, F, T], [F, T, F], [F, F, F]]),
        ([[0, 1, 0], "[1 0 1]", [T, T, F], None], MULTI, [[F, T, F], [T, F, T], [T, T, F], [None] * 3]),
        (["[0. 0.5 1.]"], MULTI, [[F, 0.5, T]]),
        ([[0, 0, 1], [0.5, 0.5, 0]], CHOICE, ["blue", {"red": 0.5, "green": 0.5, "blue": 0}]),
        (
            ["['a', \"b's\"]", '["a"]', "[]", "['a' \"b's\"]", "[np.str_('a')]"],
            None,
            [[T, T], [T, F], [F, F], [T, T], [T, F]],
        ),
        ([["red"], "['blue']"], CHOICE, ["red", "blue"]),
        (["[urgent]", "(a)", "[0, 5)"], None, ["[urgent]", "(a)", "[0, 5)"]),
        (["RED", "green.", "\uff42lue"], CHOICE, ["red", "green", "blue"]),
        (["post", "Post", "Post", "e\u0301", "\xe9"], None, ["Post", "Post", "Post", "\xe9", "\xe9"]),
        (["c", "C"], {"criteria": ["c", "C"]}, ["c", "C"]),
        (["n/a", "post", "bank"], None, ["n/a", "post", "bank"]),
        (["n/a", "good"], {"type": "score", "criteria": ["n/a", "good"]}, [0, 1]),
        (['{"a": ["x"]}', {"a": ["y"]}, {"a": []}], {"column": "q.a.-1"}, ["x", "y", None]),
    ],
)
def test_what_cells_become(cells, spec, wanted):
    assert golds(cells, spec) == wanted


@pytest.mark.parametrize(
    ("cells", "spec", "words"),
    [
        ([1, 2], CHOICE, "give `start`"),
        ([0, 3], {**CHOICE, "start": 0}, "line 2.*class id names no option"),
        ([1], {"type": "choice", "criteria": ["10", "20"]}, "names no option"),
        ([[0, 1, 0], [1, 1, 0]], None, "vectors without names.*`criteria`"),
        ([[0, 1, 0], [1, 0]], MULTI, "line 2.*vector of the wrong length"),
        ([{"picked": ["red"]}], None, "label is an object.*column: q.picked"),
        (['{"picked": ["red"]}'], None, "label is an object"),
        ([[{"value": "red"}]], None, "column: q.0.value"),
        (["red"], {"column": "q.name"}, "no such column"),
    ],
)
def test_cells_that_are_refused(cells, spec, words):
    with pytest.raises(JevError, match=words):
        golds(cells, spec)


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        ([0, 1, 2], "read as a score.*type: choice"),
        (["a", "a", "A", "a.", "b"], "2 labels.*'A' as 'a', 'a.' as 'a'"),
        (["yes", "n/a", "n/a", "NaN", "no"], "3 cells say 'n/a' or 'NaN'"),
        (["a", "a"], "choice with one option"),
    ],
)
def test_a_doubt_is_one_counted_warning(cells, words):
    with pytest.warns(JevWarning, match=words) as caught:
        golds(cells)
    assert len(caught) == 1


def test_categories_of_floats_and_intervals():
    frame = pd.DataFrame({"text": ["x", "y"], "q": pd.Categorical([1.0, 0.5], [0.5, 1.0, 2.0], ordered=True)})
    assert golds(frame) == [1, 0]
    assert golds(frame.assign(q=pd.cut([7, 1], [0, 5, 10]))) == [1, 0]
    assert golds(frame.assign(q=[np.array(["a", "b"]), np.array(["b"])])) == [[T, T], [F, T]]


def test_splits_whose_class_labels_differ(tmp_path):
    def table(names):
        features = datasets.Features(text=datasets.Value("string"), q=datasets.ClassLabel(names=names))
        return datasets.Dataset.from_dict({"text": ["x"], "q": [0]}, features)

    table(["c", "b"]).to_parquet(tmp_path / "t[1].parquet")
    table(["wrong"]).to_parquet(tmp_path / "t1.parquet")
    made = from_table({"train": table(["a", "b"]), "test": tmp_path / "t[1].parquet"}, "text", ["q"])
    asked = jev_dataset.to_record(made["test"][0])["questions"]["q"]
    assert (list(asked["criteria"]), asked["label"]) == (["a", "b", "c"], "c")


def test_a_real_column_wins_over_a_path_and_a_label_cannot_be_inside_the_state():
    rows = [{"a.b": "real", "a": {"b": "nested", "c": "x"}}]
    assert records(rows, "a.b", {"q": {"column": "a.c"}})[0]["state"] == "real"
    with pytest.raises(ValueError, match="both a label and part of the state"):
        records(rows, "a", {"q": {"column": "a.c"}})


STRAY = 'text\tq\n"Wait, he said\ta\nfine\tb\nA pipe of 3"\ta\nlast\tb\n'


@pytest.mark.parametrize("mark", ["\t", ";"])
def test_a_quote_that_swallows_rows(mark, tmp_path):
    path = sheet(tmp_path, STRAY.replace("\t", mark))
    with pytest.raises(JevError, match="line 2: a quote swallows rows.*quoting: none"):
        golds(path)
    assert golds(path, quoting="none") == list("abab") and golds(path, quoting="minimal") == list("ab")


def test_line_ends_in_a_cell_are_kept_and_are_no_stray_quote(tmp_path):
    found = records(sheet(tmp_path, 'text,q\r\n"Hi, Al\r\nbye",a\r\nx,b\r\n'), questions=["q"])
    assert found[0]["state"] == "Hi, Al\r\nbye"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_header_and_encoding(encoding, tmp_path):
    (tmp_path / "t.tsv.gz").write_bytes(gzip.compress("x, y\tcafé\nz\tthé\n".encode(encoding)))
    assert golds(tmp_path / "t.tsv.gz", header=["text", "q"], encoding=encoding) == ["café", "thé"]
    with pytest.raises(JevError, match="`encoding` is 'klingon'"):
        golds(tmp_path / "t.tsv.gz", encoding="klingon")


def test_a_workbook_reads_like_its_csv_export(tmp_path):
    rows = [["Tickets"], [], ["id", "text", "Team", "angry", "stars"], ["007", "NA", "post", True, 1]]
    rows += [["008", WANTED[1]["state"], "bank", False, 3], ["009", "fine"]]
    for name, sheets in {
        "one.xlsx": {"notes": [["Hello"]], "March": rows},
        "two.xlsx": {"a": rows[:4], "b": rows},
    }.items():
        with xlsxwriter.Workbook(tmp_path / name) as book:
            for title, cells in sheets.items():
                page = book.add_worksheet(title)
                for number, row in enumerate(cells):
                    page.write_row(number, 0, row)
    assert records(tmp_path / "one.xlsx") == WANTED
    with pytest.raises(JevError, match="several sheets fit.*`sheet`"):
        records(tmp_path / "two.xlsx")
    assert len(from_table(tmp_path / "two.xlsx", "text", ["team"], sheet="b")) == 3
    (tmp_path / "broken.ods").write_text(CSV)
    with pytest.raises(JevError, match="broken.ods: unreadable file"):
        records(tmp_path / "broken.ods")


def test_an_open_document_sheet_reads_as_its_csv(tmp_path):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = [["id", "text", "Team", "angry", "stars"], ["007", "NA", "post", "yes", 1], ["008", "é", "bank", "no", 3]]
    body = "".join(f"<table:table-row>{''.join(map(cell.format, row))}</table:table-row>" for row in rows)
    with zipfile.ZipFile(tmp_path / "one.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f'<table:table table:name="March">{body}</table:table>')
    (tmp_path / "one.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows), encoding="utf-8")
    assert records(tmp_path / "one.ods") == records(tmp_path / "one.csv") != []


SETTINGS = {"state": "text", "questions": {**QUESTIONS, "stars": {"type": "score", "instructions": "Stars?"}}}


def test_a_table_is_data_everywhere(cli, tmp_path):
    (tmp_path / "q.json").write_text(json.dumps(SETTINGS))
    (tmp_path / "suite").mkdir()
    for name in ("train.csv", "dev.csv"):
        (tmp_path / "suite" / name).write_text(CSV)
    path = sheet(tmp_path, CSV)
    assert cli("validate", path, "--questions", "q.json", "--json").json["valid"] == 3
    assert list(cli("stats", "suite", "--questions", "q.json", "--json").json["splits"]) == ["train", "validation"]
    assert cli("split", path, "--questions", "q.json", "-o", "parts", "--json").json["records"] == 3
    assert read(path, questions="q.json") == WANTED
    frame = pd.read_csv(path, dtype=str, keep_default_na=False)
    assert jev_dataset.validate(frame, questions=SETTINGS).ok
    assert jev_dataset.stats(frame, state="text", questions=QUESTIONS).labelled == 6
    assert sum(jev_dataset.split(frame, questions=SETTINGS).num_rows.values()) == 3
    assert "also an input" in cli("convert", path, "--questions", "q.json", "-o", "q.json", status=1).err


@pytest.mark.parametrize("command", [["validate"], ["stats"], ["train", "--backbone", "tiny", "-o", "m"]])
@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
def test_a_table_without_questions_prints_a_file_to_start_from(command, name, cli, tmp_path):
    rows = [{"id": number, "body": f"A message numbered {number}", "team": "ab"[number % 2]} for number in range(8)]
    write(name, rows) if name.endswith("l") else pd.DataFrame(rows).to_csv(name, index=False)
    result = cli(command[0], name, *command[1:], status=1)
    said = result.out + result.err
    assert said.count("'id', 'body', 'team'") == 1 and "--questions" in said
    (tmp_path / "q.yaml").write_text(said[said.index("state:") :].split("\n\n")[0])
    with warnings.catch_warnings():
        warnings.simplefilter("error", JevWarning)
        assert jev_dataset.stats(name, questions="q.yaml").labels == {"team": {"a": 4, "b": 4}}
