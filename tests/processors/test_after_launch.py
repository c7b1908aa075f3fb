"""A router's first month: off-topic texts, new classes, new names, drift, audits and examples."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import fisher_exact, ks_2samp
from sklearn.metrics import roc_auc_score

import processors
from jev_dataset import JevWarning
from jev_dataset.tables.asking import DefaultQuestions
from processors import Predictor
from processors.artifacts.questions import QuestionSet
from processors.artifacts.states import Familiarity, unit

from ..support.records import FIXTURES
from ..support.tickets import tickets

RNG = np.random.default_rng(0)
OFF_TOPIC = [" ".join(RNG.choice(["QZX", "###", "ÄÖÜ", "^^^", "JKV"], 3)) + f" {n}" for n in range(40)]


def fresh(count, first=300):
    """Rows that the router has not seen, with numbers of the same length as those that it has."""
    return tickets(count, first)


def test_unfamiliar_texts_are_reviewed(router):
    predict = Predictor.from_pretrained(router)
    known, others = predict(list(fresh(90).text)), predict(OFF_TOPIC)
    assert {each["answers"]["team"]["review_reason"] for each in others} == {"unfamiliar"}
    assert predict(OFF_TOPIC[0])["familiarity"] == 0 and predict(fresh(1).text[0])["familiarity"] == pytest.approx(
        known[0]["familiarity"], abs=1e-3
    )
    found = processors.evaluate(predict, fresh(90), off_topic=OFF_TOPIC, resamples=0).off_topic
    vectors = predict.scorer.state_vectors(list(map(json.dumps, [*fresh(90).text, *OFF_TOPIC])))
    assert found["auroc"] == pytest.approx(
        roc_auc_score([1] * 90 + [0] * 40, predict.policy.familiarity.scores(vectors))
    )
    assert (found["caught"], found["automated"]) == (1, 0)


@pytest.mark.parametrize(
    "settings, lost",
    [({}, 0.05), ({"unfamiliar_rate": 0.3}, 0.3), ({"unfamiliar_rate": 0}, 0), ({"off_topic": OFF_TOPIC}, 0.01)],
)
def test_a_setting_decides_how_many_are_lost(settings, lost, router):
    predict, frame = Predictor.from_pretrained(router), fresh(200)
    processors.calibrate(predict, frame, **settings)
    answered = predict(frame)
    assert (answered.team_predicted_review_reason == "unfamiliar").mean() == pytest.approx(lost, abs=0.011)
    assert answered.familiarity.mean() == pytest.approx(0.5, abs=0.02)


def test_no_centroid_is_one_texts_vector():
    vectors = unit(RNG.normal(size=(60, 16)))
    found = Familiarity.fit(np.concatenate([vectors, vectors[:1], vectors[:1]]))
    assert found.scores(vectors).max() < 0.95 and Familiarity.fit(vectors[:2]) is None


def test_a_new_class_costs_the_old_ones_nothing(router, cli):
    rows = pd.DataFrame({"text": [f"Thanks, the app crashes {n}" for n in range(100, 125)], "team": "software"})
    rows[:5].to_csv("new.csv", index=False)
    said = cli("train", "new.csv", "--init-from", router, "-o", "m").err
    before, after = Predictor.from_pretrained(router), Predictor.from_pretrained("m")
    assert "thresholds do not suit" in said and after.policy.thresholds is None
    assert list(after.questions) == ["team", "angry"] and list(after.questions["team"]["criteria"])[-1] == "software"
    assert (after(rows[5:]).team_predicted == "software").mean() > 0.8
    old, new = before(fresh(90)), after(fresh(90))
    assert (old.team_predicted == new.team_predicted).mean() > 0.97 and (
        old.angry_predicted == new.angry_predicted
    ).all()
    vectors = before.scorer.state_vectors(list(map(json.dumps, rows.text[5:])))
    assert (after.policy.familiarity.scores(vectors) > before.policy.familiarity.scores(vectors)).mean() > 0.8


def test_corrections_are_learnt(router, tmp_path):
    texts = [f"Thanks, the invoice is wrong {n}" for n in range(100, 120)]
    predict = Predictor.from_pretrained(router)
    right = next(name for name in ("billing", "account") if predict(texts[0])["answers"]["team"]["choice"] != name)
    run = processors.train(
        [{"state": text, "team": right} for text in texts[:10]], init_from=router, output_dir=tmp_path
    )
    assert {each["answers"]["team"]["choice"] for each in run.predictor(texts[10:])} == {right}
    assert processors.evaluate(run.predictor, fresh(60), resamples=0).accuracy > 0.97


def test_fine_tuning_on_one_class_is_warned_of(trained, tmp_path):
    rows = [{"state": "Where is my refund?", "team": "refunds"}] * 2
    with pytest.warns(JevWarning, match="may make it forget"):
        run = processors.train(rows, init_from=trained, output_dir=tmp_path, max_steps=1)
    assert len(run.predictor.questions) == 3 and len(run.predictor.questions["team"]["criteria"]) == 5


@pytest.mark.filterwarnings("error::jev_dataset.JevWarning")
def test_renaming_changes_no_probability(router, cli):
    cli("rename", router, "team: {f1: billing, billing: post}", "-o", "a")
    assert cli("rename", "a", "team: {account: billing}", "-o", "b", "--json").json["dropped"] == ["team"]
    texts = [*fresh(6).text, "Hello"]
    for first, swapped, merged in zip(*(Predictor.from_pretrained(name)(texts) for name in (router, "a", "b"))):
        old, shares = first["answers"]["team"], first["answers"]["team"]["probabilities"]
        assert swapped["answers"]["team"]["probabilities"] == {
            "account": shares["account"],
            "post": shares["billing"],
            "billing": shares["f1"],
        }
        assert (
            swapped["answers"]["team"]["review_reason"] == old["review_reason"]
            and merged["answers"]["angry"] == first["answers"]["angry"]
        )
        assert merged["answers"]["team"]["probabilities"] == pytest.approx(
            {"billing": shares["account"] + shares["f1"], "post": shares["billing"]}, abs=1e-12
        )
        assert merged["answers"]["team"]["needs_review"]
    assert Predictor.from_pretrained("b")(texts[0])["answers"]["team"]["choice"] == "billing"
    later = fresh(60).replace({"team": {"f1": "billing", "billing": "post", "account": "billing"}})
    assert processors.calibrate("b", later).thresholds["questions"]["team"]
    further = processors.train(later[:6], init_from="b", output_dir="c").predictor
    assert (
        list(further.questions["team"]["criteria"]) == ["billing", "post"]
        and (further(later).team_predicted == later.team).all()
    )
    for names, words in [
        ("team: {x: y}", "is no option"),
        ("angry: {true: yes}", "is a noul"),
        ("team", "give the new names"),
    ]:
        assert words in cli("rename", router, names, "-o", "d", status=1).err


def test_a_merge_keeps_the_order_that_a_sequential_model_reads(tmp_path):
    predict = Predictor.from_pretrained(FIXTURES / "v1" / "model")
    predict = Predictor(predict.model, processors.JevProcessor(predict.processor.tokenizer))
    predict.question_set = QuestionSet(DefaultQuestions({"q": {"type": "choice", "criteria": dict.fromkeys("abc")}}))
    shares = predict("Hi")["answers"]["q"]["probabilities"]
    processors.rename(predict, {"q": {"c": "a"}}, tmp_path / "m")
    found = Predictor.from_pretrained(tmp_path / "m")("Hi")["answers"]["q"]["probabilities"]
    assert found == pytest.approx({"a": shares["a"] + shares["c"], "b": shares["b"]}, abs=1e-12)
    assert predict("Hi")["answers"]["q"]["probabilities"] == shares


def test_drift(router, cli):
    model, order = shutil.copytree(router, "m"), RNG.permutation(600)
    traffic = fresh(600).iloc[order]
    processors.calibrate(model, traffic[:300])
    traffic[300:][["id", "text"]].to_csv("same.csv", index=False)
    assert "No drift" in cli("drift", model, "same.csv").out
    new = pd.DataFrame({"id": "new", "text": [f"<b>QZX ### ÄÖÜ</b> {n}" for n in range(40)]})
    pd.concat([traffic[300:], new]).to_csv("new.csv", index=False)
    found = cli("drift", model, "new.csv", "--json", "--report", "r.html", status=1).json
    assert found["drifted"] and {each["id"] for each in found["groups"][0]["examples"]} == {"new"}
    half = {check["subject"]: check for check in found["checks"] if check["kind"] == "mix of less familiar texts"}
    lower = Predictor.from_pretrained(model)(pd.read_csv("new.csv")).nsmallest(170, "familiarity")
    for team, share in lower.team_predicted.value_counts(normalize=True).items():
        assert half[f"'team': '{team}'"]["now"] == pytest.approx(share, abs=0.01)
    page = Path("r.html").read_text(encoding="utf-8")
    assert "<svg" in page and "&lt;b&gt;QZX" in page and "<b>" not in page
    assert f"<td>{found['checks'][0]['now']:.3f}</td>" in page
    cli("rename", model, "team: {f1: billing, billing: post}", "-o", "renamed")
    again = processors.drift("renamed", "new.csv").checks
    assert sorted(check.p for check in again) == pytest.approx(sorted(check["p"] for check in found["checks"]))
    mix = processors.drift(model, traffic[300:].query("team != 'f1'"))
    assert {check.kind for check in mix.checks if check.drifted} >= {"mix of answers"}
    assert "no record of held-out" in cli("drift", FIXTURES / "v1" / "model", "same.csv", status=2).err


def test_drifts_p_values_are_scipys(router):
    predict, traffic = Predictor.from_pretrained(router), pd.concat([fresh(60), fresh(45, 600).query("team == 'f1'")])
    checks = processors.drift(predict, traffic).checks
    p_values = {(check.kind, check.subject): check.p for check in checks}
    tests = Counter(check.kind for check in checks)
    before = next(answers for answers in predict.policy.traffic.questions.values() if answers.name == "team")
    now = predict(traffic)
    had, has = before.options["f1"], (now.team_predicted == "f1").sum()
    table = [[has, len(now) - has], [had, before.options.total() - had]]
    wanted = 2 * fisher_exact(table, "greater").pvalue * tests["mix of answers"]
    assert p_values["mix of answers", "'team': 'f1'"] == pytest.approx(wanted) and wanted < 1
    had, has = before.reviewed, now.team_predicted_needs_review.sum()
    table = [[has, len(now) - has], [had, before.options.total() - had]]
    wanted = min(1, fisher_exact(table, "greater").pvalue * tests["share reviewed"])
    assert p_values["share reviewed", "'team'"] == pytest.approx(wanted)
    unsure = fresh(40).assign(text=lambda rows: rows.text + " and you billed me")
    check = next(c for c in processors.drift(predict, unsure).checks if (c.kind, c.subject) == ("confidence", "'team'"))
    samples = predict(unsure).team_predicted_probability.round(4), before.confidence.astype(float).round(4)
    assert check.p == pytest.approx(2 * ks_2samp(*samples, "greater", "asymp").pvalue, rel=1e-6, abs=0) and check.p < 1


def test_an_unoffered_label_is_a_miss_and_changes_are_written(router, trained, cli):
    frame = fresh(40)
    frame.loc[:7, "team"] = ["Returns"] * 7 + ["returns"]
    frame.to_csv("week.csv", index=False)
    team = (found := processors.evaluate(router, "week.csv", report="r.html")).summary["by"]["question"]["team"]
    assert found.summary["unoffered"] == {"team": {"Returns": 8}} and "'Returns' (8)" in " ".join(repr(found).split())
    assert (team["questions"], team["accuracy"], team["options"]["Returns"]["recall"]) == (40, 0.8, 0) and team[
        "deployed"
    ]["wrong"]
    json.dumps(found.to_dict(), allow_nan=False)
    assert processors.calibrate(Predictor.from_pretrained(router), "week.csv").after["questions"] == 80
    assert processors.evaluate(trained, [{"state": "Hi", "team": "new"}]).summary["unoffered"] == {"team": {"new": 1}}
    cli("rename", router, "team: {f1: account, account: f1}", "-o", "swapped")
    cli("evaluate", router, "week.csv", "--compare", "swapped", "--changes", "changed.csv")
    changed, given = pd.read_csv("changed.csv"), Predictor.from_pretrained(router)(frame)
    assert list(changed.id) == list(given.id[given.team_predicted != "billing"]) and set(changed.question) == {"team"}


def test_examples_name_the_users_rows(router, cli):
    known = tickets(30).rename(columns={"id": "ticket"})
    known.to_csv("known.csv", index=False)
    Path("q.yaml").write_text("state: text\nid: ticket\nquestions: [team]\n")
    (response,) = processors.predict(router, known[4:5], examples="known.csv", questions="q.yaml")
    assert response["id"] == "t4" and len(response["examples"]) == 3
    assert response["examples"][0] == {
        "id": "t4",
        "state": known.text[4],
        "labels": {"team": "billing"},
        "similarity": pytest.approx(1, abs=1e-5),
    }
    cli("predict", router, "known.csv", "--examples", "known.csv", "-o", "out.csv")
    assert pd.read_csv("out.csv").examples[4].startswith("5: team=billing, angry=true; ")
