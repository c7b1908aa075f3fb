"""From texts with no labels to a model, and back through the file that `review` writes."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import jev_dataset
import processors
from jev_dataset import JevError, display
from processors.evaluation.review import with_labels
from processors.methods.biencoder.propagation import Clustering

from ..support import tickets as support
from ..support.records import read
from ..support.tickets import QUICK, TOPICS

QUESTIONS = {
    "team": {
        "type": "choice",
        "instructions": "Which team?",
        "criteria": {team: f"{topic} " * 3 for team, topic in TOPICS.items()},
    },
    "angry": {"type": "noul", "instructions": "Angry?"},
}
FLAGS = ["--option-layout", "bi-encoder", "-o", "model"]


def tickets(count, first=0):
    """Tickets that dwell on their topic, so that a random encoder groups them by it."""
    table = support.tickets(count, first)
    return table.assign(text=(table["team"].map(TOPICS) + " ") * 3 + table["text"])


def unit(rows):
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)


@pytest.mark.parametrize("seed", range(3))
def test_options_move_to_their_clouds_however_uneven(seed):
    rng = np.random.default_rng(seed)
    truth = np.repeat(np.arange(4), [300, 60, 30, 20])
    vectors = unit(np.eye(32)[truth] + 0.12 * rng.normal(size=(len(truth), 32)))
    names = unit(np.eye(32)[:4] + 0.8 * np.roll(np.eye(32)[:4], 1, 0))  # each name leans towards another's cloud
    clustering = Clustering(vectors, names, np.zeros((len(truth), 4)))
    before, after = (((vectors @ rows.T).argmax(1) == truth).mean() for rows in (names, clustering.fit()[0]))
    assert before < 0.93 and after > 0.98 and clustering.agreement() > 0.5


def test_neighbours_that_share_only_a_topic_do_not_agree():
    rng = np.random.default_rng(0)
    vectors = np.eye(32)[np.arange(600) % 20] + 0.1 * rng.normal(size=(600, 32)) * np.where(np.arange(32) < 30, 1, 0.1)
    assert abs(Clustering(unit(vectors), unit(np.eye(32)[30:]), np.zeros((600, 2))).agreement()) < 0.05


@pytest.fixture
def texts(cli):
    tickets(120)[["id", "text"]].to_csv("texts.csv", index=False)
    Path("q.json").write_text(json.dumps({"state": "text", "questions": QUESTIONS}))
    return ["texts.csv", "--questions", "q.json"]


def answers(model="model"):
    fresh = tickets(30, 500)
    found = processors.Predictor.from_pretrained(model)(fresh[["text"]])
    return found, {name: (found[name] == fresh[name]).mean() for name in QUESTIONS}


@pytest.mark.filterwarnings("ignore:The model was not trained on the question 'angry'")
@pytest.mark.parametrize("more", [[], ["--max-steps", 2], ["--option-layout", "passages"]], ids=str)
def test_a_table_with_no_label_column_trains(more, cli, texts, backbone):
    result = cli("train", *texts, "--backbone", backbone, *FLAGS, *more, "--json")
    assert "'team' is learnt from where 120 texts lie" in result.err and "Nothing is learnt for ['angry']" in result.err
    assert result.json["steps"] == (2 if "--max-steps" in more else 0) and not result.json["thresholds"]
    found, accuracy = answers()
    assert accuracy["team"] == 1 and found["team_needs_review"].all()


@pytest.mark.parametrize(("rows", "words"), [(12, "there are 12"), (120, "seldom get the same option")])
def test_a_doubtful_choice_is_left_as_it_was(rows, words, cli, texts, backbone, monkeypatch):
    monkeypatch.setattr(Clustering, "agreement", lambda self: 0.1)
    pd.concat([tickets(rows)[["text"]]] * (120 // rows)).to_csv("texts.csv", index=False)
    said = cli("train", *texts, "--backbone", backbone, *FLAGS).err
    assert "'team' is left as the encoder answers it" in said and words in said
    request = {"state": "Thanks, it is late", "questions": {"team": QUESTIONS["team"]}}
    before = processors.Predictor.from_pretrained(backbone, option_layout="bi-encoder")(request)["answers"]["team"]
    after = processors.Predictor.from_pretrained("model")(request)["answers"]["team"]
    assert after["probabilities"] == pytest.approx(before["probabilities"], abs=1e-5)


def test_with_nothing_to_learn_the_next_step_is_named(cli, texts, backbone):
    Path("q.json").write_text(json.dumps({"state": "text", "questions": {"angry": QUESTIONS["angry"]}}))
    assert "`label` add a teacher" in cli("train", *texts, "--backbone", backbone, *FLAGS, status=1).err
    Path("q.json").write_text(json.dumps({"state": "text", "questions": {"team": "Which team?"}}))
    assert "no such column" in cli("train", *texts, "--backbone", backbone, *FLAGS, status=1).err


def test_the_loop_closes(cli, texts, backbone):
    processors.train(tickets(40), backbone, "teacher", **QUICK)
    cli("label", "teacher", *texts, "--only", "angry", "-o", "taught.jsonl")
    cli("train", "taught.jsonl", "--backbone", backbone, *FLAGS)
    assert answers()[1] == {"team": 1, "angry": 1}
    cli("review", "taught.jsonl", "--model", "model", "-o", "next.xlsx")
    cli("predict", "model", "taught.jsonl", "-o", "answers.csv")
    rows = pd.read_excel("next.xlsx", engine="calamine")
    assert len(rows) == 120 and "jev_table" not in [*rows, *pd.read_csv("answers.csv")]
    # The person contradicts the teacher in most rows, and leaves the others empty.
    rows = rows.assign(question="angry", label=np.where(rows["text"].str.contains("furious"), "No", "YES"))
    rows.assign(label=rows["label"][:110]).to_csv("next.csv", index=False, sep=";")
    cli("train", "taught.jsonl", "--labels", "next.csv", "--backbone", backbone, *FLAGS[:-1], "again")
    assert answers("again")[1] == {"team": 1, "angry": 0}
    assert "filled in" in cli("review", "taught.jsonl", "--model", "again", "-o", "next.csv", status=1).err
    cli("review", "taught.jsonl", "--model", "again", "--labels", "next.csv", "-o", "last.csv")
    assert not set(pd.read_csv("last.csv").query("question == 'angry'")["id"]) & set(rows["id"][:110])
    lost = cli("label", "teacher", *texts, "--only", "team", "-o", "taught.jsonl", status=1).err
    assert "has a teacher for ['angry']" in lost


def test_a_few_reviewed_labels_do_not_stop_the_clustering(cli, texts, backbone):
    rows = tickets(6).assign(question="team").rename(columns={"team": "label"})
    rows[["id", "text", "question", "label"]].to_csv("next.csv", index=False)
    assert set(rows["label"]) == set(TOPICS)
    assert "is learnt from where" in cli("train", *texts, "--labels", "next.csv", "--backbone", backbone, *FLAGS).err


def test_an_export_reads_the_state_that_its_questions_name(texts, backbone):
    pytest.importorskip("onnxruntime")
    untrained = processors.Predictor.from_pretrained(backbone, option_layout="bi-encoder")
    processors.export(untrained, "onnx", questions="q.json")
    wanted = untrained({"state": tickets(1)["text"][0], "questions": QUESTIONS})["answers"]["team"]["probabilities"]
    assert next(processors.predict("onnx", "texts.csv"))["answers"]["team"]["probabilities"] == pytest.approx(
        wanted, abs=1e-4
    )


def test_reviewed_rows_are_never_held_out(backbone, tmp_path, capsys):
    table = tickets(300).astype({"angry": object})
    filled = table[:150].melt(["id", "text"], None, "question", "label")
    table.loc[:149, ["team", "angry"]] = None
    settings = {"questions": {"state": "text", "questions": QUESTIONS}, "option_layout": "bi-encoder"}
    run = processors.train(table, backbone, tmp_path, labels=filled, freeze_backbone=True, **settings)
    assert "Of the 150 rows" in capsys.readouterr().err
    assert set(run.evaluation.answers()["id"]) <= set(table["id"][150:])


ASKED = {**QUESTIONS, "urgency": {"type": "score", "criteria": ["1", "2", "3"], "soft": [1, 1, 0]}}
RECORDS = [{"id": f"00{n}", "state": text, "questions": ASKED} for n, text in enumerate(["=1", "Two\nlines", "a", "A"])]


def filled_in(*lines):
    Path("next.csv").write_text("\n".join(["id,text,question,label", *lines]))
    return with_labels(jev_dataset.load(RECORDS, split="train"), ["next.csv"])[0]


def test_labels_find_their_records_after_a_spreadsheet(cli):
    found = filled_in(
        "0,'=1,team, Billing ", '1,"Two\r\nlines",urgency,3.0', "003,A,angry,TRUE", "002,,angry,0", "9,x,y,"
    )
    labels = [
        {name: asked["label"] for name, asked in one["questions"].items() if "label" in asked} for one in read(found)
    ]
    assert labels == [{"team": "billing"}, {"urgency": 2}, {"angry": False}, {"angry": True}]
    assert not read(found)[1]["questions"]["urgency"].get("soft")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("001,other,team,f1", "row matches no record"),
        ("7,,team,f1", "row matches no record"),
        ("000,=1,tea,f1", "no such question"),
        ("000,=1,team,f2", "names no option"),
        ("000,=1,urgency,0", "names no option"),
        ("002,a,angry,no", "two labels: next.csv, line 2"),
    ],
)
def test_a_row_that_does_not_fit_is_an_error(line, words, cli):
    with pytest.raises(JevError, match=f"next.csv, line 3.*{words}"):
        filled_in("002,a,angry,yes", line)


@pytest.mark.parametrize(
    ("command", "name"),
    [("label", "in.jsonl.gz"), ("label", "in.csv"), ("predict", "in.parquet"), ("evaluate", "in.jsonl")],
)
def test_long_jobs_show_their_total(command, name, cli, router, monkeypatch):
    class Shown(display.tqdm):
        def __init__(self, *args, disable, **settings):
            super().__init__(*args, **{**settings, "delay": 0, "disable": bool(disable)})

    tickets(50).to_csv("in.csv", index=False)
    if name != "in.csv":
        jev_dataset.save(jev_dataset.from_table(tickets(50), "text", ["team"]), name)
    monkeypatch.setattr(display, "tqdm", Shown)
    output = ["-o", "out.jsonl"] * (command != "evaluate")
    assert "45/45" in cli(command, router, name, "--split", "train[5:]", *output).err


def test_a_slow_model_gets_batches_of_a_few_seconds(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(display, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    batches = []
    for batch in display.paced([pa.table({"n": range(500)})] * 2):
        clock[0] += 0.4 * len(batch)
        batches.append(batch["n"].to_pylist())
    assert sum(batches, []) == [*range(500)] * 2 and 4 < max(map(len, batches)) <= 25
