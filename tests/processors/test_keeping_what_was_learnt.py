"""Further training, new names and half precision keep a model's answers, or are refused."""

import shutil

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

import processors
from jev_dataset import JevError
from processors import JevProcessor, Predictor

from ..support.records import FIXTURES
from ..support.tickets import QUICK, SETTINGS, TOPICS, tickets

JOBS = pd.DataFrame({"text": ["Are you hiring? 1", "Can I apply for a job? 2"], "team": "jobs"})
TEXTS = list(tickets(30, 300).text)


@pytest.mark.parametrize(
    "questions, cause",
    [
        ({"team": "Which desk?"}, "reworded question"),
        ({"team": "Which team"}, "reworded question"),
        ({"team": {"criteria": dict.fromkeys([*TOPICS, "jobs"], "text"), "instructions": "Which team?"}}, "reworded"),
        ({"desk": {"column": "team", "instructions": "Which team?", "criteria": [*TOPICS, "jobs"]}}, "another name"),
        ({"hiring": {"column": "team", "criteria": ["jobs", "other"]}}, "one answer"),
    ],
)
def test_a_few_rows_cannot_replace_a_question(questions, cause, router, tmp_path):
    with pytest.raises(JevError, match=cause):
        processors.train(
            JOBS, init_from=router, output_dir=tmp_path / "m", questions={**SETTINGS, "questions": questions}
        )
    assert not (tmp_path / "m").exists()


def test_fine_tuning_on_a_new_class_alone_is_refused(trained, tmp_path):
    with pytest.raises(JevError, match="only new options.*`source`"):
        processors.train([{"state": "A job?", "team": "jobs"}] * 2, init_from=trained, output_dir=tmp_path)


def test_a_new_tag_goes_only_where_it_belongs(backbone, tmp_path):
    questions = {"state": "text", "questions": {"team": {"instructions": "About {label}?", "separator": ";"}}}
    before = processors.train(tickets(150), backbone, tmp_path / "a", **QUICK | {"questions": questions}).predictor
    after = processors.train(JOBS, init_from=tmp_path / "a", output_dir=tmp_path / "b").predictor
    old, new = before(pd.DataFrame({"text": TEXTS})), after(pd.DataFrame({"text": TEXTS}))
    assert not new["team.jobs"].any() and after(JOBS[["text"]])["team.jobs"].all()
    assert old["team.billing"].equals(new["team.billing"])


@pytest.mark.parametrize(
    "steps, label, now",
    [([{"f1": "post"}], "f1", "post"), ([{"f1": "post"}, {"post": "billing"}], "F1", "billing")],
)
def test_a_label_from_before_a_rename_is_refused(steps, label, now, router, tmp_path):
    model = router
    for number, names in enumerate(steps):
        model = processors.rename(model, {"team": names}, tmp_path / str(number)).output
    rows = pd.concat([JOBS, JOBS.assign(team=label)])
    with pytest.raises(JevError, match=f"now calls '{label}' '{now}'"):
        processors.train(rows, init_from=model, output_dir=tmp_path / "m")


@pytest.mark.parametrize("others", [list(TOPICS), ["billing", "post", "x"]])
@pytest.mark.filterwarnings("ignore:The questions")
def test_a_rename_leaves_a_question_with_the_same_instructions_alone(others, backbone, tmp_path):
    table = tickets(150).assign(desk=lambda rows: rows.team.map(dict(zip(TOPICS, others))))
    questions = {"state": "text", "questions": {"team": "Which?", "desk": "Which?"}}
    before = processors.train(table, backbone, tmp_path / "a", **QUICK | {"questions": questions}).predictor
    processors.rename(before, {"team": {"f1": "billing", "billing": "post"}}, tmp_path / "b")
    for old, new in zip(before(TEXTS), Predictor.from_pretrained(tmp_path / "b")(TEXTS)):
        assert new["answers"]["desk"] == old["answers"]["desk"]
        assert new["answers"]["team"]["probabilities"]["billing"] == old["answers"]["team"]["probabilities"]["f1"]


@pytest.mark.parametrize("names", ["team: {f1: a}\nteam: {billing: b}", "team: {f1: a, f1: b}"])
def test_no_line_of_a_rename_is_dropped(names, router, tmp_path):
    with pytest.raises(ValueError, match="given twice"):
        processors.rename(router, names, tmp_path)


def test_a_head_survives_saving_in_half_precision(router, tmp_path):
    processors.rename(router, {"team": {"f1": "post"}}, tmp_path / "m", dtype="bfloat16")
    heads = (Predictor.from_pretrained(folder).model.head.state_dict() for folder in (router, tmp_path / "m"))
    torch.testing.assert_close(*heads, atol=0, rtol=0)


def test_a_head_that_was_saved_with_rounded_keys_is_refused(router, tmp_path):
    path = shutil.copytree(router, tmp_path / "m") / "model.safetensors"
    weights = load_file(path)
    save_file({**weights, "head.keys": weights["head.keys"].float()}, path, {"format": "pt"})
    with pytest.raises(ValueError, match="lost its learnt options"):
        Predictor.from_pretrained(path.parent)


@pytest.mark.parametrize(
    "criteria, texts",
    [
        ({"404": "error", "500": "error"}, ["404: error", "500: error"]),
        ({"猫": "动物", "狗": "动物"}, ["猫: 动物", "狗: 动物"]),
        ({"S": "small", "L": "large"}, ["S: small", "L: large"]),
        ({"A": "same", "B": "same"}, ["A: same", "B: same"]),
        ({"B": "red", "A": "blue"}, ["red", "blue"]),
        ({"1": "red", "2": "blue"}, ["red", "blue"]),
    ],
)
def test_likelihood_drops_only_names_that_count(criteria, texts):
    record = {"state": "s", "questions": {"q": {"type": "choice", "criteria": criteria}}}
    segments = processors.show([record], option_layout="likelihood").sequences[0].segments
    assert [each["text"] for each in segments if each["segment"] == "option"] == [f": {text}" for text in texts]


def test_a_stored_likelihood_model_keeps_its_wording(tmp_path):
    JevProcessor.from_pretrained(FIXTURES / "v3" / "likelihood").save_pretrained(tmp_path)
    assert JevProcessor.from_pretrained(tmp_path).prompt.drops_short_names


@pytest.mark.parametrize(
    "flood, subject", [("Thanks, my parcel is late 7", "the commonest text"), ("", "empty states")]
)
def test_drift_finds_a_flood(flood, subject, router, tmp_path):
    usual = [{"state": text} for text in tickets(215, 300).text]
    checks = processors.drift(router, usual + [{"state": flood}] * 300).checks
    assert [check.subject for check in checks if check.kind == "floods" and check.drifted] == [subject]
    assert not any(check.drifted for check in processors.drift(router, usual).checks if check.kind == "floods")


def test_drift_counts_the_empty_rows_that_it_skips(router, cli):
    pd.concat([tickets(60, 300), tickets(60).assign(text="")]).to_csv("t.csv", index=False)
    assert "is empty" in cli("drift", router, "t.csv", status=2).err
    checks = cli("drift", router, "t.csv", "--on-error", "skip", "--json", status=1).json["checks"]
    assert next(check["now"] for check in checks if check["subject"] == "empty states") == 0.5


def test_drift_checks_a_merged_question(router, tmp_path):
    processors.rename(router, {"team": {"f1": "billing"}}, tmp_path / "m")
    checks = processors.drift(tmp_path / "m", tickets(300, 300).query("team == 'account'")).checks
    mix = {check.subject: check for check in checks if check.kind == "mix of answers"}
    assert mix["'team': 'billing'"].drifted and mix["'team': 'billing'"].before == pytest.approx(2 / 3, abs=0.02)
