"""From a table to decisions: remembered questions, tables out, thresholds, review and the report."""

import csv
import datetime
import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from python_calamine import CalamineWorkbook
from scipy.stats import binom
from sklearn.metrics import f1_score, precision_recall_fscore_support

import jev_dataset
import processors
from jev_dataset import JevError, JevWarning
from jev_dataset.example import example_records
from processors import Predictor
from processors.artifacts.thresholds import safe_threshold
from processors.evaluation.metrics import Outcomes
from processors.evaluation.scored import Scored

from ..support.records import write
from ..support.tickets import SETTINGS, tickets


def test_a_model_answers_its_own_questions(router, tmp_path):
    predict, frame = Predictor.from_pretrained(router), tickets(3, 1000).set_index("id")
    wanted = [predict({"state": text, "questions": predict.questions}) for text in frame.text]
    assert [response["answers"]["team"]["choice"] for response in wanted] == list(frame.team)
    assert predict(frame.text.iloc[0]) == predict({"state": frame.text.iloc[0]}) == wanted[0]
    assert [each["answers"]["angry"]["noul"] for each in predict(list(frame.text))] == pytest.approx(
        [each["answers"]["angry"]["noul"] for each in wanted], abs=1e-4
    )
    answered = predict(frame)
    pd.testing.assert_frame_equal(answered[list(frame)], frame)
    assert list(answered.team_predicted) == list(frame.team)
    assert predict({"id": 7, "state": "Hi"})["id"] == 7
    predict.save_pretrained(tmp_path)
    assert Predictor.from_pretrained(tmp_path).questions == predict.questions
    assert "['team']" in (router / "README.md").read_text()


def test_a_question_never_seen_is_warned_of_once(trained, tmp_path):
    predict = Predictor.from_pretrained(trained)
    negated = {"state": "Hi", "questions": {"angry": {"type": "noul", "instructions": "Is this NOT urgent?"}}}
    with pytest.warns(JevWarning, match="not trained on the question 'angry'") as caught:
        predict(negated), predict(negated), predict(example_records()["test"][0])
    assert len(caught) == 1
    (shutil.copytree(trained, tmp_path / "old") / "jev_questions.json").unlink()
    with pytest.raises(JevError, match="no fixed questions"):
        Predictor.from_pretrained(tmp_path / "old")("Hi")


def test_a_table_is_scored_with_the_models_options(router, tmp_path):
    week = tickets(30, 1000).query("team != 'account'").drop(columns="angry")
    week.to_csv(tmp_path / "week.csv", index=False)
    for given in (None, {"state": "text", "questions": ["team"]}):
        found = processors.evaluate(router, tmp_path / "week.csv", questions=given, resamples=0).summary
        assert list(found["by"]["options"]) == ["3"] and found["accuracy"] > 0.8
    with pytest.warns(JevWarning, match="offers 2 of the model's 3 options"):
        processors.evaluate(router, jev_dataset.from_table(week, "text", {"team": "Which team?"}), resamples=0)


def rows_of(path):
    if path.suffix == ".parquet":
        return pd.read_parquet(path).astype(object).where(lambda frame: frame.notna(), "").to_dict("records")
    if path.suffix == ".xlsx":
        header, *rows = CalamineWorkbook.from_path(path).get_sheet_by_index(0).to_python()
        return [dict(zip(header, row)) for row in rows]
    return list(csv.DictReader(path.open(newline="")))


@pytest.mark.parametrize("name", ["out.csv", "out.xlsx", "out.parquet"])
def test_a_table_in_and_a_table_out(name, router, cli):
    Path("new.csv").write_text('id,Text,team,sum\n007,"Thanks, you billed me twice",unheard of,-5\n8,,,=1+1\n9,Hi,,\n')
    assert "line 3: no state" in cli("predict", router, "new.csv", "-o", name, status=1).err
    assert not Path(name).exists()
    cli("predict", router, "new.csv", "-o", name, "--on-error", "skip")
    first, skipped, last = rows_of(Path(name))
    added = [
        stem + ending
        for stem in ("team_predicted", "angry")
        for ending in ("", "_probability", "_needs_review", "_review_reason")
    ]
    assert list(first) == ["id", "Text", "team", "sum", *added, "familiarity", "skipped"]
    assert [first[key] for key in ("id", "team", "sum", "team_predicted")] == ["007", "unheard of", "-5", "billing"]
    assert skipped["sum"] == ("'=1+1" if name.endswith("csv") else "=1+1")
    assert "no state" in skipped["skipped"] and skipped["team_predicted"] == last["skipped"] == ""
    assert skipped["angry_needs_review"] in (True, "true") and 0.5 <= float(last["angry_probability"]) <= 1


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_table_out_warns_of_what_was_not_read(on_error, trained, cli):
    Path("in.jsonl").write_text('{"state": "Hi", "image": "a.png", "id": 1, "id": 2, "size": 1e-400}\n')
    said = cli("predict", trained, "in.jsonl", "-o", "out.csv", "--on-error", on_error).err
    assert all(words in " ".join(said.split()) for words in ("other media are not read", "given twice", "1e-400"))


def test_types_survive_and_responses_carry_ids(router, trained, data, cli):
    frame = tickets(2).drop(columns=["team", "angry"]).assign(n=[1, 2], day=datetime.date(2026, 1, 2))
    frame.to_parquet("in.parquet")
    cli("predict", router, "in.parquet", "-o", "out.xlsx")
    cli("predict", router, "out.xlsx", "-o", "out.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet")[list(frame)], pd.read_parquet("in.parquet"))
    assert [json.loads(line)["id"] for line in cli("predict", router, "in.parquet").out.splitlines()] == ["t0", "t1"]
    cli("predict", trained, write("states.jsonl", [{"id": 1, "state": "Hi"}]), "-o", "records.csv")
    assert list(rows_of(Path("records.csv"))[0])[:3] == ["id", "state", "team"]
    assert "written as one of" in cli("predict", router, "in.parquet", "-o", "out.ods", status=1).err


def outcomes(confidence, right):
    count, gold = len(confidence), np.stack([right, ~right], 1).ravel().astype(float)
    log_probs = np.log(np.stack([confidence, 1 - confidence], 1)).ravel()
    return Outcomes(Scored(log_probs, gold, np.full(count, 2), np.zeros(count, int), np.arange(count)))


@pytest.mark.parametrize("overconfidence", [1, 2])
def test_the_safe_threshold_keeps_its_promise(overconfidence):
    rng = np.random.default_rng(0)

    def draw(count):
        confidence = np.clip(1 - 0.5 * rng.beta(0.4, 1.6, count), 0, 1 - 1e-9)
        return confidence, (1 - confidence) * overconfidence

    population, errors = draw(200_000)
    order = np.argsort(-population)
    best = (np.cumsum(errors[order]) / np.arange(1, len(order) + 1) <= 0.05).mean()
    covered = []
    for _ in range(400):
        confidence, error = draw(1000)
        threshold = safe_threshold(confidence, rng.random(1000) > error, 0.05).threshold
        covered.append(0 if threshold is None else (population >= threshold).mean())
    assert (np.array(covered) > best).sum() <= binom.ppf(0.95, 400, 0.05)
    assert np.mean(covered) >= 0.75 * best


def test_too_little_data_says_how_much_would_do():
    def safe(count, right=True):
        return safe_threshold(np.linspace(0.6, 0.99, count), np.full(count, right), 0.05)

    assert safe(59).coverage == 1 and safe(58).threshold is None
    assert 59 <= safe(20).needed <= 66 and safe(200, False).needed is None


def test_thresholds_are_stored_and_applied(trained, data, cli):
    model = shutil.copytree(trained, "model")
    records = example_records()["validation"]
    assert Predictor.from_pretrained(model)(records[0])["answers"]["team"]["review_reason"] == "uncalibrated"
    stored = cli("calibrate", model, data, "--error-rate", 0.2, "--json").json["thresholds"]
    scored = cli("evaluate", model, data, "--split", "validation", "--error-rate", 0.2, "--json").json["by"]["question"]
    assert stored["questions"] == pytest.approx({name: group["safe_threshold"] for name, group in scored.items()})
    answers = [response["answers"] for response in Predictor.from_pretrained(model)(records)]
    for name, group in scored.items():
        automated = np.mean([not each[name]["needs_review"] for each in answers])
        assert automated == pytest.approx(group["safe_coverage"], abs=1.01 / len(records))
    assert max(group["safe_coverage"] for group in scored.values()) > 0
    assert cli("calibrate", model, data, "--by-type", "--json").json["thresholds"]["error_rate"] == 0.2


def test_figures_for_each_option_equal_scikit_learns(router, cli):
    frame = tickets(90, 1000)
    frame.loc[:19, "team"] = "f1"
    frame.to_csv("test.csv", index=False)
    given = Predictor.from_pretrained(router)(frame).team_predicted
    found = cli("evaluate", router, "test.csv", "--compare", router, "--json", "--report", "r.html").json
    team = found["by"]["question"]["team"]
    table = [[each[key] for each in team["options"].values()] for key in ("precision", "recall", "f1", "support")]
    np.testing.assert_allclose(table, precision_recall_fscore_support(frame.team, given))
    assert team["macro_f1"] == pytest.approx(f1_score(frame.team, given, average="macro"))
    assert found["difference"]["by"]["question"]["team"]["accuracy"] == 0
    page = Path("r.html").read_text()
    assert "<th>f1</th>" in page and "Minus " in page and "<td>t1001</td>" in page and "rgba(220" in page
    lines = cli("evaluate", router, "test.csv").out.splitlines()
    assert "deployed" in lines[0] and len(lines) < 33 and max(map(len, lines)) <= 80


def test_review_finds_flipped_labels(backbone, cli):
    frame = tickets(240)
    frame.loc[[4, 50, 101], "team"] = "f1"
    frame.to_csv("t.csv", index=False)
    Path("q.json").write_text(json.dumps(SETTINGS))
    cli("review", "t.csv", "--questions", "q.json", "--backbone", backbone, "-o", "suspects.csv")
    top = rows_of(Path("suspects.csv"))[:3]
    wanted = {("t4", "f1", "billing"), ("t50", "f1", "account"), ("t101", "f1", "account")}
    assert {(row["id"], row["label"], row["suggestion"]) for row in top} == wanted


def test_review_ranks_what_to_label_next(router):
    frame = tickets(20, 1000).assign(text=lambda frame: ["zzz", "zzz", *frame.text[2:]])
    frame.loc[:9, ["team"]] = None
    with warnings.catch_warnings():
        warnings.simplefilter("error", JevWarning)
        found = processors.review(frame, model=router).to_pandas()
    predict = Predictor.from_pretrained(router)
    shares = [sorted(predict(text)["answers"]["team"]["probabilities"].values()) for text in found.text]
    margins = [each[-1] - each[-2] for each in shares]
    assert len(found) == 9 and set(found.question) == {"team"} and np.diff(margins).min() > -1e-4


def test_early_stopping_and_the_names_of_sources(cli):
    parts = {name: rows[:12] for name, rows in example_records().items() if name != "test"}
    for folder in ("a", "b"):
        Path(folder).mkdir()
        for name, rows in parts.items():
            write(f"{folder}/{name}.jsonl", [{"state": row["state"], "questions": row["questions"]} for row in rows])
    flags = ["--backbone", "tiny", "-o", "m", "--learning-rate", 0, "--max-steps", 20, "--early-stopping", 2, "--json"]
    found = cli("train", "--source", "a", "--source", "b", *flags).json
    assert found["steps"] == 3 and list(found["metrics"]["by"]["source"]) == ["a", "b"]
