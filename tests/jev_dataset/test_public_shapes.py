"""More of the shapes that public data sets come in. `test_other_tools.py` runs the cases of corpus-inputs.json."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pytest
import yaml

import jev_dataset
from jev_dataset import JevError, from_table
from jev_dataset.reader import Reader

from ..support.records import noul, write

pytestmark = pytest.mark.filterwarnings("ignore::jev_dataset.JevWarning")


def asked(rows, settings, state="text"):
    return [jev_dataset.to_record(row)["questions"] for row in from_table(rows, state, {"q": settings})]


def rows_of(**columns):
    return [{"text": f"row {n}", **dict(zip(columns, cells))} for n, cells in enumerate(zip(*columns.values()))]


def test_classes_are_renamed_however_they_are_stored():
    renames = {"neg": "negative", "pos": "positive"}
    typed = datasets.Dataset.from_list(rows_of(q=[1, 0])).cast_column("q", datasets.ClassLabel(names=list(renames)))
    for rows, settings in [
        (rows_of(q=["pos", "neg"]), {"rename": renames}),
        (rows_of(q=["POS", "neg."]), {"rename": renames}),
        (typed, {"rename": renames}),
        (rows_of(q=[1, 0]), {"rename": renames, "type": "choice", "criteria": list(renames)}),
        (rows_of(q=[1, 0]), {"rename": {0: "negative", 1: "positive"}}),
        (rows_of(neg=[0, 1], pos=[1, 0]), {"rename": renames, "type": "choice", "columns": list(renames)}),
    ]:
        shown = [(list(questions["q"]["criteria"]), questions["q"]["label"]) for questions in asked(rows, settings)]
        assert shown == [(["negative", "positive"], "positive"), (["negative", "positive"], "negative")]


@pytest.mark.parametrize(
    "rows, settings",
    [
        (rows_of(a=[2, 0], b=[1, 3]), {"votes": ["a", "b"]}),
        (rows_of(v=[{"x": 1, "y": 0}, {"z": 2, "w": 2}]), {"votes": "v"}),
        (rows_of(good=["x", "z"], bad=["y", "a"]), {"criteria_columns": ["good", "bad"], "best": "good"}),
        (rows_of(good=["x", "z"], bad=["y", "a"], q=[0, 0]), {"criteria_columns": ["good", "bad"]}),
        (rows_of(items=[[{"t": "x", "q": 1}], [{"t": "y", "q": 0}]]), {"each": "items", "instructions": "Is {t}?"}),
        (rows_of(q=["pos", "neg"]), {"rename": {"neg": "negative"}}),
    ],
)
def test_what_was_settled_reads_the_table_in_the_same_way(rows, settings):
    reader = Reader(rows, questions={"q": settings}, state="text")
    remembered = json.loads(json.dumps(reader.settled.to_dict()))
    assert list(jev_dataset.load(rows, questions=remembered)["train"]) == list(reader.stored("train"))


def test_swapping_the_columns_of_a_preference_pair_changes_only_the_label():
    settings = {"criteria_columns": ["chosen", "rejected"]}
    one = asked(rows_of(chosen=["b", "c"], rejected=["a", "d"], q=["chosen"] * 2), settings)
    other = asked(rows_of(chosen=["a", "d"], rejected=["b", "c"], q=["rejected"] * 2), settings)
    assert json.dumps(one) == json.dumps(other) and "chosen" not in json.dumps(one)
    lettered = asked(
        rows_of(reply_a=["b", "c"], reply_b=["a", "d"], q=["A"] * 2), {"criteria_columns": ["reply_a", "reply_b"]}
    )
    assert lettered[0]["q"]["label"] == "reply_a"


def test_votes_of_scores_and_nouls():
    rows = rows_of(yes=[3, 0], no=[1, None])
    assert [questions["q"].get("soft") for questions in asked(rows, {"votes": ["yes", "no"], "type": "noul"})] == [
        0.75,
        None,
    ]
    levels = {"votes": ["no", "yes"], "type": "score", "criteria": ["low", "high"]}
    assert asked(rows, levels)[0]["q"]["soft"] == [1, 3]


def test_counts_are_refused_unless_they_are_called_raters():
    rows = rows_of(a=[1, 2, 3], b=[3, 2, 1])
    with pytest.raises(JevError, match="add up to 4.*votes: \\[a, b\\]"):
        asked(rows, {"columns": ["a", "b"]})
    assert asked(rows, {"columns": ["a", "b"], "raters": True})[0]["q"]["soft"] == [0.5, 0, 0.5]


def test_minus_one_is_a_level_beside_other_labels_and_ambiguous_beside_only_one():
    assert [questions["q"]["label"] for questions in asked(rows_of(q=[-1, 0, 1]), {})] == [0, 1, 2]
    with pytest.raises(JevError, match="not yes or no"):
        asked(rows_of(q=[-1, 1]), {"type": "noul"})


@pytest.mark.parametrize(
    "rows, settings, cause",
    [
        (rows_of(q=["yes", "no"]), {"instructions": "Is it {q}?"}, "both a label and part of the instructions"),
        (rows_of(items=[[{"right": 1}]]), {"each": "items", "type": "noul"}, "no item of `each` has"),
        (rows_of(a=[["x"]], q=[[1, 0]]), {"each": ["a", "q"], "type": "noul"}, "different lengths"),
        (rows_of(v=[[1, 2]]), {"votes": "v"}, "votes without names"),
        (rows_of(a=["x"], b=[-2]), {"votes": ["a", "b"]}, "not a count"),
        (rows_of(a=["x"], b=["y"]), {"criteria_columns": ["a", "b"], "best": "c"}, "no such column"),
        (rows_of(q=["a", "b"]), {"rename": {"a": "b", "b": "a"}}, "both sides"),
    ],
)
def test_mistakes_are_refused(rows, settings, cause):
    with pytest.raises(JevError, match=cause):
        asked(rows, settings)


def test_the_labels_of_each_may_not_be_in_the_state():
    with pytest.raises(ValueError, match="both a label and part of the state"):
        asked([{"passage": {"items": [{"q": 1}]}}], {"each": "passage.items", "type": "noul"}, state="passage")


def test_instructions_find_their_column_in_any_letter_case(tmp_path):
    (tmp_path / "t.csv").write_text("Text,Topic,Q\nGoal!,football,yes\n")
    assert asked(tmp_path / "t.csv", {"instructions": "About {topic}?"})[0]["q"]["instructions"] == "About football?"


def test_splits_with_names_of_their_own(tmp_path):
    names = ["train", "dev_matched", "validation_mismatched-00000-of-00001", "test_r1", "test_r2"]
    for name in names:
        write(tmp_path / f"{name}.jsonl", [noul(name)])
    sizes = {"train": 1, "test": 2, "validation_matched": 1, "validation_mismatched": 1}
    assert jev_dataset.load(tmp_path).num_rows == sizes
    assert jev_dataset.load(tmp_path, split="test_r2")["state"] == ['"test_r2"']


@pytest.mark.parametrize(
    "columns, settings",
    [
        (["Spam", "Fine"], {"criteria": ["fine", "spam"]}),
        (["spam", "FINE."], {"criteria": ["fine", "rude", "spam"]}),
        (["junk", "Fine"], {"criteria": ["fine", "spam"], "rename": {"junk": "spam"}}),
        (["n1", "n2"], {"criteria": ["spam", "fine"]}),
        (["spam", "not_spam"], {"criteria": ["spam", "fine"]}),
    ],
)
def test_columns_find_their_options(columns, settings):
    rows = rows_of(**dict(zip(columns, [[1], [0]])))
    soft = asked(rows, {"votes": columns, **settings})[0]["q"]["soft"]
    assert [option for option in soft if soft[option]] == ["spam"]
    if len(settings["criteria"]) == 2:
        assert asked(rows, {"columns": columns, "one_hot": True, **settings})[0]["q"]["label"] == "spam"


def test_a_class_is_known_by_its_name_in_every_form_of_votes():
    settings = {"type": "choice", "criteria": ["fine", "spam"]}
    assert (
        asked(rows_of(Spam=[1, 0], Fine=[0, 1]), {"columns": ["Spam", "Fine"], **settings})[0]["q"]["label"] == "spam"
    )
    assert asked(rows_of(v=[{"Spam": 2}]), {"votes": "v", **settings})[0]["q"]["soft"] == {"fine": 0, "spam": 2}
    own = {"criteria_columns": ["A", "B"], "votes": ["b", "a"]}
    assert asked(rows_of(A=["x"], B=["y"], a=[0], b=[2]), own)[0]["q"]["soft"] == {"A": 0, "B": 2}


@pytest.mark.parametrize("columns", [["spam", "ok"], ["spam_votes", "fine_votes"], ["nSpam", "n2"]])
def test_a_column_in_another_options_place_is_refused(columns):
    for settings in ({"votes": columns}, {"columns": columns, "one_hot": True}):
        with pytest.raises(JevError, match="in the place of 'fine'.*`rename`"):
            asked(rows_of(**dict(zip(columns, [[1], [0]]))), {"criteria": ["fine", "spam"], **settings})


@pytest.mark.parametrize(
    "votes, options",
    [
        ([{"spam": 3}, {"rude": 1, "fine": 2}, {}], [["fine", "rude", "spam"]] * 3),
        (["{'b': 2, 'a': 1}", "{'b': 2, 'c': 1}", "{'c': 3, 'a': 0}"], [list("abc")] * 3),
        ([{"b": 3, "a": 0}, {"a": 3, "b": 0}], [list("ab")] * 2),
        ([{"b": 3, "a": 0}, {"b": 0, "a": 3}], [list("ba")] * 2),
        ([{"b": 1, "a": 0}, {"b": 0, "c": 1}, {"a": 1, "c": 0}], [list("ba"), list("bc"), list("ac")]),
        ([{"Rome": 2, "Oslo": 1}, {"cat": 1, "dog": 2}], [["Rome", "Oslo"], ["cat", "dog"]]),
    ],
)
def test_the_keys_of_votes_do_not_tell_the_answer(votes, options):
    for labels in ("needed", "ignored"):
        reader = Reader(rows_of(v=votes), questions={"q": {"votes": "v"}}, state="text")
        reader.labels = labels
        assert [row["questions"][0]["options"] for row in reader.stored("train")] == options


def test_one_file_beside_several_tables(cli):
    settings = {"state": "text", "beside": {"q": "labels.txt"}, "questions": ["q"]}
    Path("d").mkdir()
    for name in ("train-2", "train-3"):
        write(f"d/{name}.jsonl", [{"text": f"{name} {number}"} for number in range(2)])
    Path("d/labels.txt").write_text("a\nb\nc\nd\n\n")
    assert jev_dataset.to_pandas("d", questions=settings)["label"].tolist() == list("abcd")
    for text, refusal in [("a\nb\n", "2 lines for 4 rows"), ("a\n", "1 lines for 4"), ("a\n" * 5, "5 lines for 4")]:
        Path("d/labels.txt").write_text(text)
        with pytest.raises(JevError, match=refusal):
            jev_dataset.load("d", questions=settings)
    for name, refusal in [("train-10", "no clear order"), ("test", "{split}")]:
        write(f"d/{name}.jsonl", [{"text": name}])
        with pytest.raises(JevError, match=refusal):
            jev_dataset.load("d", questions=settings)


@pytest.mark.parametrize("name", ["rationale", "Explanation", "label_reason", "annotator notes"])
def test_the_starter_file_leaves_the_reason_for_a_label_out(name):
    reasons = {name: [f"Case {number} is plainly a matter for billing, as anyone can see" for number in range(8)]}
    rows = rows_of(q=["billing", "cancel"] * 4, mail=[f"Please look at order {n}" for n in range(8)], **reasons)
    for columns, state in [(["q", "mail", name], "mail"), (["q", name], name)]:
        with pytest.raises(JevError) as refusal:
            jev_dataset.load(pd.DataFrame(rows)[columns])
        assert yaml.safe_load(str(refusal.value).partition("\n\n")[2]) == {
            "state": state,
            "questions": {"q": "What is the q?"},
        }


def test_an_empty_split_is_named():
    data = {"train": [noul()], "test": []}
    for job in (jev_dataset.load, jev_dataset.stats, jev_dataset.to_pandas, lambda data: jev_dataset.mix([data])):
        with pytest.raises(JevError, match="no records: in the test split"):
            job(data)
    with pytest.raises(JevError, match="test table|test split"):
        from_table({"train": rows_of(q=["a", "b"]), "test": []}, "text", ["q"])


def test_a_file_beside_the_table_is_no_output(cli):
    write("train.jsonl", [{"text": "a"}, {"text": "b"}])
    Path("labels.jsonl").write_text("1\r\n0\r\n\r\n")
    Path("q.yaml").write_text("state: text\nbeside: {q: labels.jsonl}\nquestions: [q]\n")
    assert "also an input" in cli("convert", "train.jsonl", "--questions", "q.yaml", "-o", "labels.jsonl", status=1).err
    assert jev_dataset.to_pandas("train.jsonl", questions="q.yaml")["label"].tolist() == [True, False]


@pytest.mark.parametrize(("votes", "criteria"), [("pos neg", "negative positive"), ("nspam nfine", "fine spam")])
def test_a_column_of_votes_whose_name_is_near_another_option_is_refused(votes, criteria):
    rows = [{"text": "a", **dict(zip(votes.split(), (3, 0)))}]
    with pytest.raises(jev_dataset.JevError, match="its name suggests"):
        jev_dataset.from_table(rows, "text", {"q": {"votes": votes.split(), "criteria": criteria.split()}})
    read = jev_dataset.from_table(rows, "text", {"q": {"votes": votes.split(), "criteria": criteria.split()[::-1]}})
    assert read[0]["questions"][0]["soft"][1] == 0
