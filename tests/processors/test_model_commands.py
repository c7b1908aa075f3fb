"""Predictor, predict, evaluate, calibrate and label."""

import json
import os
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest

import jev_dataset
from jev_dataset import JevError
from jev_dataset.example import example_records
from processors import JevProcessor, Predictor
from processors.artifacts.policy import Policy
from processors.inference.teacher import LocalTeacher

from ..support.oracle import asked_alone, build
from ..support.records import TICKET, ask, exactly, make_records, noul, read, write
from ..support.tickets import tickets

ODD = [TICKET, ask(type="choice", criteria=["only"]), ask(type="score", criteria=[None, {"a": 1}, [2], True])]
TEST = example_records()["test"]


def shares(response):
    return [
        share
        for answer in response["answers"].values()
        for share in (
            answer["probabilities"].values() if "probabilities" in answer else (1 - answer["noul"], answer["noul"])
        )
    ]


def test_answers_are_those_of_asking_alone_in_input_order():
    model, processor = build(max_len=80)
    records = make_records(12)
    predict = Predictor(model.train(), processor, budget=150)
    predict.policy = Policy(dict.fromkeys(["choice", "score", "noul"], 2.0))
    responses = predict(records)
    assert model.training
    for record, response in zip(records, responses, strict=True):
        assert list(response["answers"]) == list(record["questions"])
        alone = [
            asked_alone(model.backbone, model.head, processor, [ask(**question) | {"state": record["state"]}])[0]
            for question in record["questions"].values()
        ]
        assert shares(response) == pytest.approx(
            [share for logits in alone for share in (logits / 2).softmax(0).tolist()], abs=1e-5
        )


def test_a_skipped_question_is_left_out_and_counted():
    model, processor = build()
    short = JevProcessor(processor.tokenizer, max_len=30, on_overflow="skip")
    long = {"type": "noul", "instructions": "late " * 40}
    with pytest.warns(UserWarning, match="questions skipped: 2"):
        found = Predictor(model, short)(
            [ask(**long), {"state": "s", "questions": {"long": long, **noul()["questions"]}}]
        )
    assert found[0]["answers"] == {}
    assert shares(found[1]) == pytest.approx(shares(Predictor(model, processor)(noul())), abs=1e-5)
    assert Predictor(model, short)([]) == []


def test_the_sdk_reads_what_predict_prints(cli, trained):
    sdk = pytest.importorskip("typesafe_sdk")
    for line, record in zip(cli("predict", trained, write("in.jsonl", ODD)).out.splitlines(), ODD, strict=True):
        parsed = sdk.SystemOneResponse.model_validate_json(line)
        assert list(parsed.answers) == list(record["questions"])
        assert parsed.usage.input_tokens > 0


def test_predict_writes_what_it_prints(cli, trained):
    printed = cli("predict", trained, write("in.jsonl", ODD)).out.splitlines()
    cli("predict", trained, "in.jsonl", "-o", "out.jsonl")
    assert list(map(json.loads, printed)) == list(map(json.loads, Path("out.jsonl").read_text().splitlines()))
    assert "also an input" in cli("predict", trained, "in.jsonl", "-o", trained / "config.json", status=1).err


def test_evaluate_a_model_and_its_saved_responses(cli, trained, data):
    found, run = cli("evaluate", trained, data, "--json").json, json.loads((trained / "jev_run.json").read_text())
    for name in ("accuracy", "nll", "brier"):
        assert found[name] == pytest.approx(run["metrics"][name], abs=1e-5)
    assert all(sum(row["questions"] for row in groups.values()) == 360 for groups in found["by"].values())
    assert found["reordered"]["questions"] == 240
    cli("predict", trained, data, "-o", "saved.jsonl")
    saved = cli("evaluate", "saved.jsonl", data, "--compare", trained, "--json").json
    assert saved["baseline"] == pytest.approx(found["baseline"])
    assert saved["difference"]["intervals"]["nll"] == pytest.approx([0, 0], abs=1e-5)
    assert (
        "The safe threshold is"
        in cli("evaluate", "saved.jsonl", data, "--compare", "saved.jsonl", "--error-rate", 0.2).out
    )


def test_reordering_moves_sequential_options_only(cli):
    write("data.jsonl", make_records(20))
    for layout in ("sequential", "isolated"):
        Predictor(*build(layout=layout)).save_pretrained(layout)
        assert (cli("evaluate", layout, "data.jsonl", "--json", "--resamples", 0).json["reordered"]["changed"] > 0) == (
            layout == "sequential"
        )


def test_responses_are_matched_by_key_and_must_line_up(cli):
    write("data.jsonl", [ask(type="choice", criteria=["a", "b"], label="a")] * 2)
    good = {"answers": {"q": {"type": "choice", "probabilities": {"b": 0.25, "a": 0.75}}}}
    assert cli("evaluate", write("r.jsonl", [good] * 2), "data.jsonl", "--json").json["brier"] == pytest.approx(0.125)
    for responses, words in (
        ([good], "too few"),
        ([good] * 3, "line 3: too many"),
        ([good, {"answers": {}}], "line 2, question 'q': no answer"),
    ):
        assert words in cli("evaluate", write("r.jsonl", responses), "data.jsonl", status=1).err


def test_the_report_is_self_contained_and_text_stays_text(cli):
    hostile = '<script src="x">alert(1)</script>'
    question = {"type": "choice", "criteria": [hostile, "b"], "label": hostile}
    write("data.jsonl", [{"state": hostile, "source": hostile, "questions": {hostile: question}}])
    write("r.jsonl", [{"answers": {hostile: {"probabilities": {"b": 1}}}}])
    cli("evaluate", "r.jsonl", "data.jsonl", "--report", "report.html")
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed(Path("report.html").read_text())
    assert tags.count("svg") == 2
    assert not {"script", "src", "href"} & set(tags)
    assert texts.count(hostile) >= 6


def test_the_report_names_levels_that_every_record_shares(cli):
    def record(levels):
        asked = {"same": ["low", "high"], "own": levels}
        return {"state": "s", "questions": {k: {"type": "score", "criteria": v, "label": 0} for k, v in asked.items()}}

    write("data.jsonl", [record(["cold", "hot"]), record(["dry", "wet"])])
    write("r.jsonl", [{"answers": dict.fromkeys(("same", "own"), {"probabilities": {"0": 0.2, "1": 0.8}})}] * 2)
    cli("evaluate", "r.jsonl", "data.jsonl", "--report", "report.html")
    page = Path("report.html").read_text()
    assert "<th>0: low</th><th>1: high</th>" in page and "<th>0</th><th>1</th>" in page


def test_a_long_comparison_shows_the_questions_that_differ_most(cli):
    names = [f"question{number}" for number in range(10)]
    write("data.jsonl", [{"state": "s", "questions": dict.fromkeys(names, noul(label=True)["questions"]["q"])}])
    for file, last in (("a.jsonl", 0.9), ("b.jsonl", 0.1)):
        write(file, [{"answers": dict.fromkeys(names, {"noul": 0.9}) | {names[-1]: {"noul": last}}}])
    printed = cli("evaluate", "a.jsonl", "data.jsonl", "--compare", "b.jsonl").out
    assert re.findall(r"question\d", printed.split("The 8 of 10 questions that differ most")[1])[0] == names[-1]


def test_calibrate_stores_what_predictor_applies(cli, trained):
    shutil.copytree(trained, "model")
    noisy = [{**record, "questions": other["questions"]} for record, other in zip(TEST, TEST[:100] + TEST[:20])]
    found = cli("calibrate", "model", write("noisy.jsonl", noisy), "--by-type", "--json").json
    assert found["after"]["nll"] < found["before"]["nll"]
    assert found["after"]["accuracy"] == found["before"]["accuracy"]
    assert len(set(found["temperatures"].values())) == 3
    assert cli("evaluate", "model", "noisy.jsonl", "--json", "--reorder", 0).json["nll"] == pytest.approx(
        found["after"]["nll"]
    )
    assert f"{found['temperatures']['noul']:.3f}" in Path("model/README.md").read_text()


def test_label_adds_a_teacher_and_nothing_else(cli, trained):
    records = [{**noul(label="Yes", note=1.0), "labels": {"q": True}}, *TEST[:3]]
    cli("label", trained, write("in.jsonl", records), "-o", "out.jsonl")
    written, responses = (
        [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()],
        Predictor.from_pretrained(trained)(records),
    )
    assert written[1]["questions"]["team"]["teacher"] == pytest.approx(responses[1]["answers"]["team"]["probabilities"])
    questions = [question for record in written for question in record["questions"].values()]
    assert all(question.pop("teacher") and question.pop("taught_by") == "trained" for question in questions)
    assert exactly(written) == exactly(records)
    assert "had a teacher already" in cli("label", trained, "out.jsonl", "-o", "out.parquet").err
    assert read("out.parquet") == read("out.jsonl")


def test_label_resumes_but_only_from_the_same_input(cli, trained, monkeypatch):
    cli("label", trained, write("in.jsonl", TEST[:15]), "-o", "whole.jsonl")
    score = LocalTeacher._score

    def interrupted(records):
        def dying(teacher, batch, first):
            if first == 7:  # the batches have 1, 2, 4 and 8 records
                raise KeyboardInterrupt
            return score(teacher, batch, first)

        with monkeypatch.context() as patch:
            patch.setattr(LocalTeacher, "_score", dying)
            cli("label", trained, write("in.jsonl", records), "-o", "out.jsonl", status=130)
        assert not Path("out.jsonl").exists()

    for records, resumed in ((TEST[:15], 7), (TEST[:3] + TEST[20:30], 3)):
        interrupted(records)
        assert (
            cli("label", trained, write("in.jsonl", TEST[:15]), "-o", "out.jsonl", "--json").json["resumed"] == resumed
        )
        found, wanted = (
            [record["questions"]["angry"]["teacher"] for record in read(name)] for name in ("out.jsonl", "whole.jsonl")
        )
        assert found == (wanted if resumed == 7 else pytest.approx(wanted, abs=1e-5))  # other batches round otherwise
        os.remove("out.jsonl")
    assert sorted(os.listdir()) == ["in.jsonl", "whole.jsonl"]


def test_a_dict_of_columns_is_called_that(router):
    predictor = Predictor.from_pretrained(router)
    frame = tickets(2)
    batch = jev_dataset.load(make_records(2), split="train")[:]
    for columns in (frame.to_dict("list"), frame.to_dict(), dict(frame), {"state": frame["text"]}, batch):
        with pytest.raises(JevError, match="a dict of columns: Give a DataFrame"):
            predictor(columns)
    with pytest.raises(JevError, match="^records, line 1: no state"):
        predictor({"text": "a", "tags": ["b"]})
    assert predictor({"state": ["Hello.", "My parcel is late."]})["answers"]  # one state, which is a list
    for wrong in ({"state": ["a", "b"]}, frame, "ab"):
        with pytest.raises(TypeError, match="`stream` takes"):
            next(predictor.stream(wrong))
