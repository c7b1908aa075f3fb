"""A chat API as the teacher: a mock on loopback for the sums and the faults, and `transformers serve`."""

import json
import math
import random
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import suppress
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest
import transformers

import processors
from processors.inference.remote import openai_client
from processors.inference.servers import _named, _shares

from ..support.processes import environment, free_port
from ..support.records import read, write
from ..support.zoo import make_backbone, make_tokenizer
from .test_teachers import KEY, Mock

pytest.importorskip("openai")
ASKED = {
    "team": {"type": "choice", "instructions": "Who?", "criteria": {"billing": "Payments", "shipping": None}},
    "angry": {"type": "noul", "instructions": "Angry?", "label": True},
    "urgency": {"type": "score", "instructions": "How urgent?", "criteria": ["low", "high"]},
}


def token(text, probability=1.0, others=()):
    top = [{"token": word, "logprob": math.log(share)} for word, share in {text: probability, **dict(others)}.items()]
    return {**top[0], "top_logprobs": top}


class Chat(Mock):
    """It gives the last option 0.75 and the first 0.25."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append(request)
        if self.path.endswith("/decisions"):
            return self.reply(200, {"answers": self.server.edit(request)})
        prompt = request["messages"][0]["content"]
        if fault := self.server.fault(request):
            return self.reply(fault[0], {"error": {"message": f"{fault[1]} {self.headers['Authorization']}"}})
        names = [line.split('"')[1] for line in prompt.splitlines() if line.startswith('- "')]
        tokens = [token('{"answer": "'), token(names[-1], 0.75, {names[0]: 0.25}), token('"}')]
        said = self.server.edit(prompt) or "".join(one["token"] for one in tokens)
        choice = {"message": {"content": said}, "logprobs": {"content": tokens} if request.get("logprobs") else None}
        self.reply(200, {"model": "big-1", "choices": [choice]})


@pytest.fixture
def chat(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), Chat) as mock:
        vars(mock).update(seen=[], fault=lambda request: None, edit=lambda prompt: None)
        mock.flags = [f"http://127.0.0.1:{mock.server_port}/v1", "in.jsonl", "--api", "chat", "--server-model", "big"]
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        yield mock
        mock.shutdown()


def records(count, asked=ASKED):
    write("in.jsonl", [{"state": f"s{number}", "questions": asked} for number in range(count)])


def teachers(path):
    return [[question.get("teacher") for question in record["questions"].values()] for record in read(path)]


def test_log_probabilities_teach_each_type(cli, chat):
    records(40)
    said = cli("label", *chat.flags, "-o", "out.jsonl").err
    assert teachers("out.jsonl") == [[{"billing": 0.25, "shipping": 0.75}, 0.75, [0.25, 0.75]]] * 40
    assert read("out.jsonl")[0]["questions"]["team"]["taught_by"] == "big-1"
    assert "The 40 records take about 120 requests and" in said and len(chat.seen) == 120
    schemas = [request["response_format"]["json_schema"]["schema"] for request in chat.seen]
    assert ["billing", "shipping"] in [schema["properties"]["answer"]["enum"] for schema in schemas]
    assert cli("evaluate", *chat.flags, "--json").json["brier"] == pytest.approx(0.125)


@pytest.mark.parametrize("field", ["top_logprobs", "logprobs", "response_format", "temperature"])
def test_a_refused_field_is_given_up_once(field, cli, chat):
    chat.fault = lambda request: request.get(field, 5) != 5 and (400, f"Unsupported: {field}")
    records(3)
    cli("label", *chat.flags, "-o", "out.jsonl", "--concurrency", 1)
    assert [of_record[1] for of_record in teachers("out.jsonl")] == [1.0 if field == "logprobs" else 0.75] * 3
    assert len(chat.seen) == 9 + {"logprobs": 2, "response_format": len(ASKED)}.get(
        field, 1
    )  # a schema is a question's


def test_a_reply_that_names_no_option_costs_only_its_question(cli, chat):
    chat.edit = lambda prompt: "Perhaps billing" * ("s1" in prompt and "Who?" in prompt)
    records(3)
    result = cli("label", *chat.flags, "-o", "out.jsonl", "--json")
    assert result.json["failed"] == 1 and "record 2: its reply to 'team' names no option" in result.err
    assert teachers("out.jsonl")[1] == [None, 0.75, [0.25, 0.75]]
    chat.edit = lambda prompt: None
    assert cli("label", *chat.flags, "-o", "out.jsonl", "--json").json["failed"] == 0 and len(chat.seen) == 10


def test_a_refused_decision_costs_only_its_question(cli, chat):
    chat.edit = lambda _: [{"type": "predicate", "probability": 0.75}, {"type": "refusal"}]
    records(2, {"angry": ASKED["angry"], "team": ASKED["team"]})
    result = cli("label", *chat.flags, "--api", "decisions", "-o", "out.jsonl")
    assert teachers("out.jsonl") == [[0.75, None]] * 2 and "refused 'team'" in result.err


def test_what_stops_the_job(cli, chat):
    records(100)
    chat.edit = lambda prompt: "Hello!"
    assert "names no option" in cli("label", *chat.flags, "-o", "out.jsonl", status=1).err and len(chat.seen) < 50
    chat.fault = lambda request: (401, "Wrong:")
    refused = cli("label", *chat.flags, "-o", "out.jsonl", status=1).err
    assert "refused the key in OPENAI_API_KEY" in refused and KEY not in refused
    assert "--server-model" in cli("label", *chat.flags[:4], "-o", "out.jsonl", status=1).err
    assert not Path("out.jsonl").exists()


@pytest.mark.parametrize(
    ("reply", "wanted"),
    [
        ('```json\n{"answer": "card arrival"}\n```', 1),
        ("Card.", 0),
        ('{"answer": 2}', 2),
        ('<think>{"answer": "card"}?</think>{"answer":"caf\\u00e9"}', 3),
        ('{"answer": "card"} or {"answer": "2"}', None),
        ('{"answer": 2.5}', None),
        ('{"answer": "cards"}', None),
        ("It is not card", None),
        ("", None),
    ],
)
def test_a_reply_is_never_guessed(reply, wanted):
    assert _named(reply, ["card", "card arrival", "2", "café"]) == wanted


@pytest.mark.parametrize("seed", range(5))
def test_many_options_get_the_probabilities_of_their_tokens(seed):
    """The oracle is a model that spells each of 60 options in two tokens, and lists five alternatives of each."""
    rng = random.Random(seed)
    first, second = (
        {word: share / sum(shares) for word, share in zip(words, shares)}
        for words in ("abcdefghijkl", "vwxyz")
        for shares in [sorted((rng.random() for _ in words), reverse=True)]
    )
    names = [one + other for one in first for other in second]
    tokens = [token('{"answer":'), token(' "a', first["a"], {f' "{word}': first[word] for word in "bcde"})]
    tokens += [token("v", second["v"], second), token('"}')]
    found = dict(zip(names, _shares(tokens, names, 0)))
    assert [found["a" + word] for word in second] == pytest.approx([first["a"] * share for share in second.values()])
    assert sum(found["c" + word] for word in second) == pytest.approx(first["c"])
    assert sum(found.values()) == pytest.approx(1) and min(found.values()) > 0


@pytest.mark.slow
def test_a_real_server_teaches_hard_answers(tmp_path):
    pytest.importorskip("fastapi")
    tokenizer = make_tokenizer(chat_template="{% for m in messages %}{{ m.content }}\n{% endfor %}")
    tokenizer.add_tokens([reply := '{"answer": "shipping"}'])
    model = transformers.AutoModelForCausalLM.from_config(make_backbone("llama", vocab_size=720).config)
    word, end = tokenizer.convert_tokens_to_ids(reply), tokenizer.eos_token_id
    model.generation_config.update(sequence_bias=[[[word], 50.0], [[word, end], 100.0]], eos_token_id=end)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    port = free_port()
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", str(tmp_path), "--port", str(port)]
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--device", "cpu"], env=environment()) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            asking = {"api": "chat", "server_model": str(tmp_path)}
            with pytest.warns(UserWarning, match="'angry' names no option"):
                taught = processors.label(f"http://127.0.0.1:{port}/v1", [{"state": "s", "questions": ASKED}], **asking)
        finally:
            server.kill()
    assert teachers(taught) == [[{"billing": 0, "shipping": 1}, None, None]]
    assert str(tmp_path) not in read(taught)[0]["questions"]["team"]["taught_by"]


@pytest.mark.parametrize(
    ("opening", "rivals", "wanted"),
    [
        ('{"answer": "', [("yes", 0.6), ("no", 0.39), ("no", 0.01)], 0.6),
        ('{"answer": "', [("yes", 0.01), ("Yes", 0.9), ("No", 0.07), ("no", 0.02)], 0.91),
        ("", [("Yes", 0.55), ("No", 0.45)], 0.55),
    ],
)
def test_every_spelling_of_an_option_counts(opening, rivals, wanted):
    listed = [{"token": word, "logprob": math.log(share)} for word, share in rivals]
    tokens = [token(opening), {**listed[0], "top_logprobs": listed}]
    assert _shares(tokens, ["no", "yes"], 1) == pytest.approx([1 - wanted, wanted])


def test_a_thought_that_was_cut_off_is_no_answer():
    assert _named('<think>Maybe {"answer": "yes"} but wait', ["no", "yes"]) is None


def test_another_server_gets_no_header_that_is_meant_for_openai(monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "secret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: secret\nX-Own: secret")
    assert "secret" not in openai_client("http://localhost/v1", "key").default_headers.values()
