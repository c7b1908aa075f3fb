"""Our server on loopback: a real process for an export, and a thread for what needs the model held still."""

import contextlib
import gzip
import http.client
import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import uvicorn

import jev_dataset
import processors
from processors import Predictor
from processors.artifacts.policy import Answer, Response
from processors.deploy import app
from processors.deploy.app import MOST_BYTES, zstd

from ..support.processes import environment, free_port
from ..support.records import ROOT, flat, read, write
from ..support.tickets import tickets

pytestmark = pytest.mark.filterwarnings("ignore::jev_dataset.JevWarning")
TEXTS = list(tickets(12, 300).text)
NO_TORCH = """
import sys
from processors.cli.main import main
status = main(["predict", sys.argv[2], "in.csv", "-o", "out.csv"]) or main(sys.argv[1:])
sys.exit(status or len({"torch", "transformers"} & set(sys.modules)))
"""


def call(port, body=None, path="/v1/systemone", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    body = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    connection.request(
        "GET" if body is None else "POST", path, body, {k.replace("_", "-"): v for k, v in headers.items()}
    )
    reply = connection.getresponse()
    content = reply.read()
    connection.close()
    return reply.status, json.loads(content) if "json" in reply.getheader("content-type", "") else content.decode()


def wait_until(is_so):
    for _ in range(1200):
        try:
            if is_so():
                return
        except ConnectionError:
            pass
        time.sleep(0.05)
    pytest.fail("it did not happen in a minute")


class Served:
    """`gate` holds the model's thread, and `batches` lists the states that it was given."""

    def __init__(self, predictor):
        self.gate, self.batches, answer, self.port = threading.Event(), [], predictor.answer, free_port()

        def held(requests):
            self.batches.append([json.loads(record.state) for record, _ in requests])
            self.gate.wait()
            return answer(requests)

        self.gate.set()
        self.service = app.Service(predictor, "")
        explaining, predictor.answer = predictor.explaining, held
        predictor.explaining = lambda explain: (
            Predictor(predictor.model, predictor.processor).explaining() if explain else explaining(False)
        )
        self.server = uvicorn.Server(uvicorn.Config(self.service.app(), port=self.port, log_level="warning", ws="none"))


@pytest.fixture
def serve():
    running = []

    def start(predictor):
        running.append((served := Served(predictor), thread := threading.Thread(target=served.server.run)))
        thread.start()
        wait_until(lambda: served.server.started)
        return served

    yield start
    for served, thread in running:
        served.gate.set()
        served.server.should_exit = True
        thread.join()


@pytest.fixture
def served(serve, router):
    return serve(Predictor.from_pretrained(router))


def test_an_export_is_served_without_torch_behind_a_key_until_sigterm(exported, tmp_path, monkeypatch):
    sdk = pytest.importorskip("typesafe_sdk")
    tickets(3).to_csv(tmp_path / "in.csv")
    port, predict = free_port(), Predictor.from_pretrained(exported)
    command = [sys.executable, "-c", NO_TORCH, "serve", exported, "--port", str(port)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, env=environment(JEV_API_KEY="sesame"), **pipes) as server:
        try:
            wait_until(lambda: server.poll() is not None or call(port, path="/health")[0] == 200)
            assert call(port, TEXTS[0])[0] == call(port, TEXTS[0], Authorization="Bearer s\xe9same")[0] == 401
            long = " ".join(TEXTS * 5)  # the client compresses it
            assert call(port, {"state": long}, Authorization="Bearer sesame") == (200, predict(long))
            client = sdk.TypeSafeClient(api_key="sesame", base_url=f"http://127.0.0.1:{port}", compression="zstd")
            assert client.system_one(state=long, questions=predict.questions).answers["angry"].noul == pytest.approx(
                predict(long)["answers"]["angry"]["noul"]
            )
            assert [each.name for each in client.models.list().models] == ["exported"]
            monkeypatch.setenv("TYPESAFE_API_KEY", "sesame")
            taught = processors.label(f"http://127.0.0.1:{port}", [{"state": TEXTS[0], "questions": predict.questions}])
            assert jev_dataset.to_record(taught[0])["questions"]["team"]["teacher"] == pytest.approx(
                predict(TEXTS[0])["answers"]["team"]["probabilities"]
            )
            with socket.create_connection(("127.0.0.1", port)) as slow:
                slow.sendall(
                    b"POST /v1/systemone HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer sesame\r\n"
                    b'Content-Length: 4\r\n\r\n"H'
                )
                call(port, path="/health")
                server.send_signal(signal.SIGTERM)
                time.sleep(0.3)
                slow.sendall(b'i"')
                assert slow.recv(12) == b"HTTP/1.1 200"
            server.wait(60)
        finally:
            server.kill()
            log = server.stdout.read()
    assert server.returncode == 0 and "parcel" not in log and "_needs_review" in (tmp_path / "out.csv").read_text(), log


def test_a_batch_answers_each_alone_and_a_bad_request_fails_alone(served, router):
    wide = {"state": "Hi", "questions": {"q": {"type": "noul", "instructions": "long " * 1500}}}
    served.gate.clear()
    with ThreadPoolExecutor(16) as pool:
        first = pool.submit(call, served.port, "first")
        wait_until(lambda: served.batches)
        replies = [
            pool.submit(call, served.port, each) for each in [wide, *({"state": t, "model": "any"} for t in TEXTS)]
        ]
        wait_until(lambda: len(served.service.batcher) == 13)
        served.gate.set()
    (status, refusal), *replies = (each.result() for each in replies)
    assert (
        first.result()[0] == 200
        and len(served.batches[1]) == 13
        and status == 422
        and "does not fit" in refusal["detail"]
    )
    for (_, found), wanted in zip(replies, map(Predictor.from_pretrained(router), TEXTS), strict=True):
        assert found.keys() == wanted.keys() and found["answers"]["angry"] == pytest.approx(
            wanted["answers"]["angry"], abs=1e-5
        )
    call(served.port, " ")
    metrics = call(served.port, path="/metrics")[1]
    assert 'jev_answers_reviewed_total{reason="empty"} 2.0' in metrics and "jev_batch_size_sum 15.0" in metrics
    assert "jev_request_latency_seconds_count 14.0" in metrics and 'jev_requests_total{status="422"} 1.0' in metrics


def test_a_full_queue_refuses_and_a_client_that_hangs_up_leaves_nothing(served, monkeypatch):
    monkeypatch.setattr(app, "MOST_WAITING", 1)
    served.gate.clear()
    with ThreadPoolExecutor() as pool:
        pool.submit(call, served.port, "first")
        wait_until(lambda: served.batches)
        with socket.create_connection(("127.0.0.1", served.port)) as leaving:
            leaving.sendall(b'POST /v1/systemone HTTP/1.1\r\nHost: a\r\nContent-Length: 6\r\n\r\n"gone"')
            wait_until(lambda: len(served.service.batcher))
            assert call(served.port, "third")[0] == 429
        wait_until(lambda: not len(served.service.batcher))
        served.gate.set()
    assert call(served.port, "last")[0] == 200 and served.batches == [["first"], ["last"]]


def test_bad_bodies_are_refused_with_the_cause(served):
    huge = b" " * (MOST_BYTES + 1)
    for body, headers, status, cause in [
        (b"{", {}, 400, "JSON"),
        (b"\xff", {}, 400, "utf-8"),
        (b"[" * 100_000, {}, 400, "deep"),
        (b'{"state": "a", "state": "b"}', {}, 422, "twice"),
        ([1], {}, 422, "an object"),
        ({}, {}, 422, "state"),
        ({"state": "a", "questions": {"q": {"type": "rank"}}}, {}, 422, "question 'q'"),
        ({"state": "a", "explain": True}, {}, 422, "cannot explain"),
        (b"", {"Content_Length": str(1 << 40)}, 413, "4 MiB"),
        (gzip.compress(huge), {"Content_Encoding": "gzip"}, 413, "4 MiB"),
        (zstd.compress(huge * 20), {"Content_Encoding": "zstd"}, 413, "4 MiB"),
        (b"abc", {"Content_Encoding": "zstd"}, 400, "not valid zstd"),
        (b"abc", {"Content_Encoding": "br"}, 415, "gzip"),
    ]:
        found = call(served.port, body, **headers)
        assert found[0] == status and cause in found[1]["detail"], found
    assert call(served.port, gzip.compress(b'\xef\xbb\xbf"Hi"'), Content_Encoding="gzip") == call(served.port, "Hi")
    described = re.search(r'url: "(.*?)"', call(served.port, path="/docs")[1])[1]
    routes = {route.path for route in served.service.app().routes} - {"/docs", f"/{described}"}
    assert call(served.port, path=f"/{described}")[1]["paths"].keys() == routes


def test_evidence_on_request(serve, backbone):
    served = serve(Predictor.from_pretrained(backbone, option_layout="passages"))
    request = {"state": "Hello", "questions": {"q": {"type": "noul"}}}
    assert "evidence" not in call(served.port, request)[1]["answers"]["q"]
    for reply in (
        call(served.port, {**request, "explain": True}),
        call(served.port, request, "/v1/systemone?explain=true"),
    ):
        assert reply[1]["answers"]["q"]["evidence"][0]["text"] == "Hello"


def test_a_language_model_is_served_as_it_is_and_a_taken_port_is_named(language_model, monkeypatch):
    started = []
    monkeypatch.setattr(uvicorn.Server, "run", lambda self, sockets: started.append(sockets[0].getsockname()[0]))
    monkeypatch.setattr("gc.freeze", lambda: None)
    processors.serve(language_model, port=0)
    assert started == ["127.0.0.1"]
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="cannot listen on localhost"):
        processors.serve(language_model, port=taken.getsockname()[1])


def wide_request(questions, options):
    criteria = ([f"{number} {each}" for each in range(options)] for number in range(questions))
    return {"state": "Hi", "questions": {f"q{n}": {"type": "choice", "criteria": c} for n, c in enumerate(criteria)}}


def test_too_much_work_is_refused_before_it_starts(serve, router):
    served = serve(Predictor.from_pretrained(router))
    wordy = {"state": "Hi", "questions": {"q": {"type": "noul", "instructions": "a" * 300_000}}}
    for request, words in [(wide_request(10, 4000), "40,000 options"), (wordy, "characters in all")]:
        status, reply = call(served.port, request)
        assert status == 413 and words in reply["detail"]
    assert served.batches == []


def test_a_large_request_holds_up_no_small_one_and_stops_with_its_client(serve, router):
    predictor = Predictor.from_pretrained(router)
    started, released, layers_run = threading.Event(), threading.Event(), []

    def hold(*_):
        if threading.current_thread() is served.service.slow_batcher._thread:
            layers_run.append(1)
            started.set()
            released.wait()

    served = serve(predictor)
    for layer in predictor.model.backbone.layers:
        layer.register_forward_hook(hold)
    connection = http.client.HTTPConnection("127.0.0.1", served.port)
    connection.request("POST", "/v1/systemone", json.dumps(wide_request(1, 4000)))
    try:
        assert started.wait(60) and call(served.port, {"state": TEXTS[0]})[0] == 200
        connection.close()
        wait_until(lambda: 'status="499"' in call(served.port, path="/metrics")[1])
    finally:
        released.set()
    served.service.slow_batcher.close()
    assert layers_run == [1]


def test_the_description_and_the_docs_name_what_is_returned(serve, router):
    served = serve(Predictor.from_pretrained(router))
    schemas = call(served.port, path="/openapi.json")[1]["components"]["schemas"]
    assert schemas["Answer"]["properties"].keys() == Answer.__annotations__.keys()
    assert schemas["Response"]["properties"].keys() == Response.__annotations__.keys() - {"skipped"}
    for name, body, path in [
        ("Health", None, "/health"),
        ("Models", None, "/v1/models"),
        ("Refusal", {}, "/v1/systemone"),
    ]:
        assert call(served.port, body, path)[1].keys() == schemas[name]["properties"].keys()
    ids = set()
    for body in ('"Hi"', "{"):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", served.port)) as connection:
            connection.request("POST", "/v1/systemone", body)
            ids.add(connection.getresponse().getheader("x-typesafe-request-id"))
    assert len(ids - {None}) == 2
    scraped = call(served.port, path="/metrics")[1]
    documented = set(re.findall(r"`(jev_[a-z_]+)`", (ROOT / "docs" / "deploying.md").read_text()))
    assert documented == set(re.findall(r"# TYPE (jev_\w+) (?:counter|histogram)", scraped)) and 'le="0.001"' in scraped


LEVELS = [{"label": "low"}, {"label": "high", "description": "Today"}]
DECISIONS = [
    {"type": "predicate", "name": "angry", "instructions": "Angry?"},
    {
        "type": "choice",
        "instructions": "Team?",
        "choices": [{"value": "bank", "description": "Money"}, {"value": "post"}],
    },
    {"type": "score", "name": "urgency", "instructions": "Urgent?", "levels": LEVELS},
    {
        "type": "choice",
        "instructions": "Late?",
        "choices": [{"value": True, "description": "Overdue"}, {"value": False}],
    },
]
SAME_QUESTIONS = {
    "angry": {"type": "noul", "instructions": "Angry?"},
    "team": {"type": "choice", "instructions": "Team?", "criteria": {"bank": "Money", "post": None}},
    "urgency": {"type": "score", "instructions": "Urgent?", "criteria": ["low", "high: Today"]},
    "late": {"type": "noul", "instructions": "Late?", "criteria": {"true": "Overdue"}},
}


def test_openais_client_gets_decisions_and_its_own_errors(serve, trained):
    predictor = Predictor.from_pretrained(trained)
    angry, team, urgency, late = predictor({"state": TEXTS[0], "questions": SAME_QUESTIONS})["answers"].values()
    served = serve(predictor)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{served.port}/v1", api_key="wrong", max_retries=0)
    (model,) = client.models.list()
    decision = client.decisions.create(model=model.id, input=TEXTS[0], questions=DECISIONS)
    answers = openai.types.Decision.model_validate(decision.to_dict(), strict=True).answers
    assert [(answer.type, answer.name) for answer in answers] == [
        (each["type"], each.get("name")) for each in DECISIONS
    ]
    assert decision.model == model.id and decision._request_id and decision.usage.total_tokens > 0
    assert answers[0].probability == pytest.approx(angry["noul"]) and answers[0].needs_review is True
    assert {each.value: each.probability for each in answers[1].probabilities} == pytest.approx(team["probabilities"])
    assert (answers[1].choice, answers[2].score) == (team["choice"], pytest.approx(urgency["score"]))
    assert [(each.value, each.label) for each in answers[2].probabilities] == [(0, "low"), (1, "high")]
    assert answers[3].probabilities[0].value is True and answers[3].choice is (late["noul"] > 0.5)
    assert answers[3].probabilities[0].probability == pytest.approx(late["noul"])

    image = [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]
    for state, questions, words in [
        (image, DECISIONS, "input_image"),
        ("a", [], "empty"),
        ("a", [{"type": "x"}], "q1"),
    ]:
        with pytest.raises(openai.BadRequestError) as refused:
            client.decisions.create(model="m", input=state, questions=questions)
        assert refused.value.type == "invalid_request_error" and words in refused.value.body["message"]
    served.service._key = b"right"
    with pytest.raises(openai.AuthenticationError) as refused:
        client.decisions.create(model="m", input="a", questions=DECISIONS)
    assert refused.value.code == "invalid_api_key"


def test_a_server_of_decisions_teaches_what_its_model_does(serve, trained, cli, monkeypatch):
    served = serve(Predictor.from_pretrained(trained))
    url = f"http://127.0.0.1:{served.port}"
    write(
        "in.jsonl",
        [{"state": state, "questions": SAME_QUESTIONS} for state in (TEXTS[0], {"body": TEXTS[1]}, TEXTS[:2])],
    )
    cli("label", trained, "in.jsonl", "-o", "wanted.jsonl")
    served.service._key = b"right"
    assert "OPENAI_API_KEY" in cli("label", url, "in.jsonl", "-o", "given.jsonl", "--api", "decisions", status=1).err
    monkeypatch.setenv("OPENAI_API_KEY", "right")
    assert "--api decisions" in cli("label", f"{url}/v1/decisions", "in.jsonl", "-o", "given.jsonl", status=1).err
    cli("label", f"{url}/v1/decisions", "in.jsonl", "-o", "given.jsonl", "--api", "decisions")
    assert flat(read("given.jsonl")) == pytest.approx(flat(read("wanted.jsonl")), abs=1e-5)
