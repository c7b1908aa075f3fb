"""Servers and chat models as teachers. The server here is a mock on loopback; test_server.py has a real one."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import transformers

import jev_dataset
import processors
from jev_dataset.example import example_records
from processors.inference import remote

from ..support.records import read, write
from ..support.zoo import make_backbone, make_tokenizer

KEY = "sk-not-for-any-file"
ASKED = {"team": {"type": "choice", "instructions": "Who?", "criteria": {"a": None, "b": None}, "label": "b"}}


class Mock(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body, **headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(text := json.dumps(body).encode())}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(text)

    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.seen.append((time.monotonic(), request))
            server.busy += 1
            server.most = max(server.most, server.busy)
        time.sleep(0.01)
        with server.lock:
            server.busy -= 1
        if status := server.fault(request):
            return self.reply(
                status, {"error": f"No: {self.headers['Authorization']}"}, **{"retry-after-ms": server.wait}
            )
        if len(request["questions"]) > 3:
            return self.reply(422, {"detail": [{"loc": ["body", "questions"], "msg": "should have at most 3 items"}]})
        server.paid += [(request["state"], name) for name in request["questions"]]
        answer = {"type": "choice", "choice": "b", "confidence": 0.5, "probabilities": {"b": 0.75, "a": 0.25}}
        usage = {"input_tokens": 1, "output_tokens": 0}
        self.reply(
            200, server.edit({"model": "m", "answers": dict.fromkeys(request["questions"], answer), "usage": usage})
        )


@pytest.fixture
def server(monkeypatch):
    pytest.importorskip("typesafe_sdk")
    monkeypatch.setenv("TYPESAFE_API_KEY", KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as mock:
        vars(mock).update(seen=[], paid=[], busy=0, most=0, wait=1, lock=threading.Lock(), fault=lambda request: None)
        mock.edit = lambda reply: reply
        mock.url = f"http://127.0.0.1:{mock.server_port}"
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        yield mock
        mock.shutdown()


def records(count, questions=ASKED):
    return write("in.jsonl", [{"state": f"s{number}", "questions": questions} for number in range(count)])


def test_a_server_labels_within_its_limits(server, cli):
    path = records(12, {f"q{number}": ASKED["team"] for number in range(7)})
    cli("label", server.url + "/v1/systemone", path, "-o", "out.jsonl", "--concurrency", 2)
    wanted = {**ASKED["team"], "teacher": {"a": 0.25, "b": 0.75}, "taught_by": "m"}
    assert [list(record["questions"].values()) for record in read("out.jsonl")] == [[wanted] * 7] * 12
    assert len(server.paid) == len(set(server.paid)) == 84 and server.most <= 2
    assert "label" not in json.dumps([request for _, request in server.seen])
    assert sorted(path.name for path in Path().iterdir()) == ["in.jsonl", "out.jsonl"]


def test_a_rate_limit_is_waited_out(server, cli):
    server.wait, server.fault = 700, lambda request: 429 * (len(server.seen) == 1)
    assert cli("label", server.url, records(1), "-o", "out.jsonl", "--json").json["failed"] == 0
    assert server.seen[1][0] - server.seen[0][0] >= 0.7


def test_nothing_is_paid_twice_and_the_key_is_nowhere(server, cli):
    path = records(10)
    server.fault = lambda request: 401 * (request["state"] >= "s5")
    stopped = cli("label", server.url, path, "-o", "out.jsonl", status=1)
    assert "refused the key" in stopped.err and not Path("out.jsonl").exists()
    server.fault = lambda request: 500 * (request["state"] == "s7")
    partial = cli("label", server.url, path, "-o", "out.jsonl", "--json")
    assert partial.json["failed"] == 1 and "record 8" in partial.err
    assert ["teacher" in record["questions"]["team"] for record in read("out.jsonl")] == [n != 7 for n in range(10)]
    assert KEY not in stopped.err + partial.err + "".join(str(file.read_bytes()) for file in Path().iterdir())
    server.fault = lambda request: None
    assert cli("label", server.url, path, "-o", "out.jsonl", "--json").json["resumed"] == 9
    assert sorted(server.paid) == [(f"s{number}", "team") for number in range(10)]


def test_a_resumed_job_refuses_another_version(server, cli):
    server.fault = lambda request: 401 * (request["state"] >= "s3")
    cli("label", server.url, records(6), "-o", "out.jsonl", "--concurrency", 1, status=1)
    server.fault, server.edit = lambda request: None, lambda reply: {**reply, "model": "m2"}
    said = cli("label", server.url, "in.jsonl", "-o", "out.jsonl", status=1).err
    assert "now answers with 'm2', but the job has answers of 'm'" in said and not Path("out.jsonl").exists()
    server.edit = lambda reply: reply
    assert cli("label", server.url, "in.jsonl", "-o", "out.jsonl", "--json").json["resumed"] == 3


def test_a_pause_of_an_hour_ends_the_requests(server, cli):
    server.wait, server.fault = 3_600_000, lambda request: 429
    assert "pause of 3,600 seconds" in cli("label", server.url, records(50), "-o", "out.jsonl", status=1).err
    assert len(server.seen) <= 4  # those that were in flight


def test_each_question_keeps_its_own_teacher(server, cli, trained):
    asked = {**ASKED, "tags.late": {"type": "noul", "instructions": "Late?"}}
    write("in.jsonl", [{"state": f"s{n}", "questions": asked if n % 2 else ASKED} for n in range(4)])
    cli("label", server.url, "in.jsonl", "-o", "first.jsonl", "--only", "team")
    second = cli("label", trained, "first.jsonl", "-o", "second.jsonl", "--only", "tags", "--json")
    assert (second.json["replaced"], second.json["resumed"], len(server.paid)) == (0, 0, 4)
    found = [list(record["questions"].values()) for record in read("second.jsonl")]
    assert [[question["taught_by"] for question in record] for record in found] == [["m"], ["m", "trained"]] * 2
    assert [record[0]["teacher"] for record in found] == [{"a": 0.25, "b": 0.75}] * 4
    assert "no such question" in cli("label", server.url, "in.jsonl", "-o", "o.jsonl", "--only", "tea", status=1).err
    assert len(server.paid) == 4 and not Path("o.jsonl").exists()


def test_an_outage_stops_the_job(server, cli, monkeypatch):
    monkeypatch.setattr(remote, "_RETRIES", 0)
    server.fault = lambda request: 503
    assert "does not answer" in cli("label", server.url, records(60), "-o", "out.jsonl", status=1).err
    assert len(server.seen) < 40
    assert (
        "secret" not in cli("label", server.url.replace("//", "//u:secret@"), "in.jsonl", "-o", "o.jsonl", status=1).err
    )


def test_a_server_is_scored_and_compared(server, cli, trained):
    server.fault = lambda request: 400 * (request["state"] == "s0")
    found = cli("evaluate", server.url, records(4), "--json").json
    assert (found["questions"], found["accuracy"], found["brier"]) == (3, 1, 0.125)
    compared = cli("evaluate", trained, "in.jsonl", "--compare", server.url, "--json")
    assert "3 questions that both answered" in compared.err and compared.json["difference"]["accuracy"] <= 0


def test_unlabelled_texts_to_a_student(server, cli):
    Path("t.csv").write_text("text\n" + "".join(f"text {number}\n" for number in range(8)))
    Path("q.yaml").write_text("state: text\nquestions:\n  team: {type: choice, criteria: [a, b]}\n")
    cli("label", server.url, "t.csv", "--questions", "q.yaml", "-o", "taught.jsonl")
    assert (
        "learns from its teacher"
        in cli("train", "taught.jsonl", "--backbone", "tiny", "-o", "m", "--max-steps", 30).err
    )
    assert processors.Predictor.from_pretrained("m")("text 3")["answers"]["team"]["probabilities"][
        "b"
    ] == pytest.approx(0.75, abs=0.1)


def test_a_large_chat_model_answers_as_the_pipeline_does(tmp_path, monkeypatch):
    monkeypatch.setitem(vars(processors.methods.method_of("letters")), "fewest_parameters", 1000)
    pytest.importorskip("transformers.decision")
    tokenizer = make_tokenizer(chat_template="{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}a:\n")
    tokenizer.add_tokens(["Yes", "No"])
    model = transformers.AutoModelForCausalLM.from_config(make_backbone("qwen2", vocab_size=720).config).eval()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    record = example_records()["test"][0]
    wide = {"state": "x", "questions": {"q": {"type": "choice", "criteria": list(map(str, range(30)))}}}
    with pytest.warns(jev_dataset.JevWarning, match="failed on 1 of 2"):
        taught = jev_dataset.to_record(processors.label(tmp_path, [record, wide])[0])["questions"]
    asked = {name: {key: q[key] for key in q if key != "label"} for name, q in record["questions"].items()}
    decide = transformers.pipeline(
        "decision", model=model, tokenizer=transformers.AutoTokenizer.from_pretrained(tmp_path)
    )
    wanted = decide({"state": record["state"], "questions": asked})
    assert taught["team"]["teacher"] == pytest.approx(wanted["team"]["probabilities"], abs=1e-4)
    assert taught["angry"]["teacher"] == pytest.approx(wanted["angry"]["noul"], abs=1e-4)


def test_a_long_request_is_not_compressed(server, monkeypatch):
    """By default the client compresses wherever it has zstd, as on Python 3.14, and many servers cannot read that."""
    compressors = pytest.importorskip("typesafe_sdk._core.compression").COMPRESSORS
    monkeypatch.setitem(compressors, "zstd", lambda body: body[::-1])
    processors.label(server.url, [{"state": "word " * 1000, "questions": ASKED}])
    assert server.paid == [("word " * 1000, "team")]


def test_unlisted_options_share_what_is_left(server):
    answer = {"type": "choice", "choice": "b", "confidence": 0.5, "probabilities": {"a": 0.25}}
    server.edit = lambda reply: {**reply, "answers": {"team": answer}}
    assert (
        read(processors.label(server.url, [{"state": "s", "questions": ASKED}]))[0]["questions"]["team"]["teacher"]["b"]
        == 0.75
    )
    (record,) = read(
        [{"state": "s", "questions": {"q": {"type": "noul"}}, "answers": {"q": {"probabilities": {"true": 0.25}}}}]
    )
    assert record["questions"]["q"]["teacher"] == 0.25


def test_one_large_record_lowers_no_limit(server):
    server.fault = lambda request: 413 * (request["state"] == "s0" and len(request["questions"]) > 1)
    asked = {name: {**ASKED["team"], "instructions": name} for name in "ab"}
    processors.label(server.url, [{"state": f"s{n}", "questions": asked} for n in range(4)], concurrency=1)
    assert [len(request["questions"]) for _, request in server.seen] == [2, 1, 1, 2, 2, 2]


@pytest.mark.parametrize("status", [200, 308, 400, 405])
def test_a_server_that_never_answers_stops_the_job(status, server, cli):
    server.fault, server.edit = (
        lambda request: status * (status != 200),
        lambda reply: {"model": "m", "usage": reply["usage"]},
    )
    assert "does not answer" in cli("label", server.url, records(200), "-o", "out.jsonl", status=1).err
    assert len(server.seen) < 60


def test_nothing_is_asked_for_a_job_that_cannot_end(server, cli):
    Path("folder.jsonl").mkdir()
    Path(".out.jsonl.journal").write_text("not a database" * 20)
    for output, words in [
        ("folder.jsonl", "is a folder"),
        ("in.jsonl/o.jsonl", "cannot write"),
        ("out.jsonl", "damaged"),
    ]:
        assert words in cli("label", server.url, records(2), "-o", output, status=1).err
    assert not server.seen


def test_a_noul_with_no_words_is_asked_by_its_name(server):
    server.edit = lambda reply: {**reply, "answers": {"spam": {"type": "noul", "noul": 0.5}}}
    processors.label(server.url, [{"state": "s", "questions": {"spam": {"type": "noul"}}}])
    assert server.seen[0][1]["questions"]["spam"]["instructions"] == "spam"
