"""Teachers behind an API, each through its official client: System One, OpenAI's decisions, and chat completions."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from jev_dataset.errors import JevError, setting, show
from jev_dataset.io import decisions
from jev_dataset.io.dialects import answer_distribution
from jev_dataset.records.questions import Question, bare_question, distribution, parse_question
from jev_dataset.records.record import Record
from jev_dataset.records.values import Json, JsonObject, loads
from jev_dataset.tables.cells import look_of

from ..encoding.prompts import is_empty, render
from .remote import TIMEOUT, Refused, RemoteTeacher, RequestFailed, openai_client
from .teacher import Answers, Shares

_PINNED = re.compile(r"pinned to '(.+?)'; requested")
_TOO_MANY = re.compile(
    r"questions.*(at most|too many|max|limit|more than)|(at most|too many|max|limit|more than).*questions"
)
_ANSWER = r'"answer"\s*:\s*"?'
_MOST_TOKENS = 1024  # of a reply, which leaves a model some room to reason first
# What a request does without, in this order, once the server has refused it in words that match.
_CONCESSIONS: list[tuple[str, dict[str, int | None]]] = [
    ("log_?probs", {"top_logprobs": 5}),
    ("log_?probs", {"top_logprobs": None, "logprobs": None}),
    ("response_format|schema|structured", {"response_format": None}),
    ("temperature", {"temperature": None}),
    ("max_completion_tokens", {"max_completion_tokens": None}),
]


def has_too_many(failure: RequestFailed) -> bool:
    return failure.status == 413 or (failure.status in (400, 422) and bool(_TOO_MANY.search(str(failure).lower())))


def worded(question: Question) -> JsonObject:
    """Return a question as the API takes it. A noul must say something, so one with no words says its name."""
    asked = bare_question(question)
    is_mute = question.type == "noul" and asked.get("instructions") is None and not any(question.descriptions)
    return {**asked, "instructions": question.name} if is_mute else asked


def shares_in(answer: Json, question: Question) -> Shares:
    """Return the probabilities in a System One answer."""
    if not isinstance(answer, dict):
        raise Refused(f"no answer to {show(question.name)}")
    try:
        given = answer_distribution(bare_question(question), answer)
        weights = distribution(question.type, given, question.options, "probabilities")
    except JevError as error:
        raise Refused(str(error.at(question=question.name))) from None
    return [weight / sum(weights) for weight in weights]


class ServerTeacher(RemoteTeacher):
    key_variable = "TYPESAFE_API_KEY"

    def __init__(self, url: str, server_model: str | None = None, concurrency: int = 4) -> None:
        base = url.rstrip("/").removesuffix("/systemone").removesuffix("/v1")
        super().__init__(base, server_model, concurrency)
        if not find_spec("typesafe_sdk"):
            raise OSError("asking a server needs typesafe-sdk: pip install 'jev-dataset[teacher]'")
        import typesafe_sdk as sdk

        self._may_adopt = not server_model
        retry = sdk.RetryPolicy(max_retries=0, timeout=None)
        try:  # the client wants a key even for a server that needs none, and `transformers serve` cannot decompress
            self._client = sdk.TypeSafeClient(
                api_key=self.api_key or "none", base_url=base, retry=retry, timeout=TIMEOUT, compression=False
            )
        except sdk.TypeSafeError as error:
            raise ValueError(f"{self.key_variable} cannot be used: {error}") from None

    def _has_too_many(self, failure: RequestFailed) -> bool:
        return has_too_many(failure)

    def _request(self, state: Json, questions: Sequence[Question]) -> tuple[Answers, str | None]:
        import typesafe_sdk as sdk

        asked = {question.name: worded(question) for question in questions}
        request: Any = {"state": state, "questions": asked, "model": self.server_model}
        try:
            reply = self._client.system_one(**request).raw_http_response.json()
        except sdk.TypeSafeError as error:
            pinned = _PINNED.search(str(error))
            if pinned and self._may_adopt and pinned[1] != request["model"]:
                self.server_model = pinned[1]  # `transformers serve` answers only to the name that it was started with
                return self._request(state, questions)
            status = 0 if isinstance(error, sdk.TypeSafeAPIConnectionError) else getattr(error, "status", 200)
            raise RequestFailed(404 if pinned else status, str(error), getattr(error, "headers", None)) from None
        if not (isinstance(reply, dict) and isinstance(answers := reply.get("answers"), dict) and answers):
            raise RequestFailed(200, "its reply has no `answers`")
        return [shares_in(answers.get(question.name), question) for question in questions], reply.get("model")


class DecisionsTeacher(RemoteTeacher):
    key_variable = "OPENAI_API_KEY"

    def __init__(self, url: str, server_model: str | None = None, concurrency: int = 4) -> None:
        base = url.rstrip("/").removesuffix("/decisions").removesuffix("/v1") + "/v1"
        super().__init__(base, server_model, concurrency)
        self.key += " decisions"
        self._client = openai_client(base, self.api_key)

    def _has_too_many(self, failure: RequestFailed) -> bool:
        return has_too_many(failure)

    def _request(self, state: Json, questions: Sequence[Question]) -> tuple[Answers, str | None]:
        import openai

        asked = [parse_question(question.name, worded(question)) for question in questions]
        request = decisions.write(state, asked, render)
        request |= {"model": self.server_model} if self.server_model else {}
        try:
            reply: Any = loads(self._client.post("/decisions", body=request, cast_to=str))
            answers = decisions.read_answers(reply["answers"], [question.name for question in questions])
        except openai.APIConnectionError as error:
            raise RequestFailed(0, str(error)) from None
        except openai.APIStatusError as error:
            advice = f"; name the model with {setting('server_model')}" * (error.param == "model")
            raise RequestFailed(
                404 if advice else error.status_code, f"{error}{advice}", error.response.headers
            ) from None
        except (ValueError, LookupError, TypeError) as error:
            raise RequestFailed(200, f"its reply is not a decision ({error!s:.100})") from None
        shares = [None if answer is None else shares_in(answer, each) for answer, each in zip(answers, questions)]
        return shares, reply.get("model")


def _names(question: Question) -> list[str]:
    return ["no", "yes"] if question.type == "noul" else question.options


def _prompt(state: Json, question: Question) -> str:
    """Word one question. It comes before the state, so that a server can cache what all the records share."""
    asked = loads(question.instructions or "null")
    lines = [question.name if is_empty(asked) else render(asked), "", "The possible answers are:"]
    for name, description in zip(_names(question), question.descriptions):
        lines.append(f'- "{name}"' + (f": {render(loads(description))}" if description else ""))
    reply = 'Reply only with {"answer": "..."}, which holds one of the possible answers exactly.'
    return "\n".join([*lines, "", "<text>", render(state), "</text>", "", reply])


def _named(reply: str, names: list[str]) -> int | None:
    """Return the option that a reply gives as its `answer`, or that is all of it."""
    reply = reply.rpartition("</think>")[2].partition("<think>")[0]
    given = {reply.strip().strip("\"'*`")}
    with suppress(ValueError):
        answers = re.findall(r'"answer"\s*:\s*("(?:[^"\\]|\\.)*"|[0-9]+\b(?!\.))', reply)
        given = {str(loads(answer)) for answer in answers} or given
    exact = [place for place, name in enumerate(names) if name in given]
    alike = exact or [place for place, name in enumerate(names) if look_of(name) in map(look_of, given)]
    return alike[0] if len(alike) == len(given) == 1 else None


def _bytes_of(token: dict[str, Any]) -> bytes:
    return bytes(token["bytes"]) if token.get("bytes") else token["token"].encode()


def _shares(tokens: list[dict[str, Any]], names: list[str], chosen: int) -> Shares:
    """Return each option's probability, from the tokens that spell the chosen one and from their alternatives.

    At each token, the options that are still possible share the probability of getting that far. An alternative counts
    evenly for the options that it begins. Those that none begins share what the listed tokens leave.
    """
    text = b"".join(map(_bytes_of, tokens))
    start = max(
        (found.end() for found in re.finditer(_ANSWER.encode(), text)), default=len(text) - len(text.lstrip(b' \n"'))
    )
    folded = bytes.lower if len({name.lower() for name in names}) == len(names) else bytes
    spelled = [folded(json.dumps(name, ensure_ascii=False)[1:].encode()) for name in names]  # with the closing quote
    shares = [0.0] * len(names)
    possible = list(range(len(names)))
    reached = 1.0
    end = 0

    def begun_by(written: bytes) -> list[int]:
        said = folded(written[start:]) if written[:start].lower() == text[:start].lower() else b""
        return [place for place in possible if said and spelled[place][: len(said)] == said[: len(spelled[place])]]

    for token in tokens:
        before = text[:end]
        end += len(own := _bytes_of(token))
        if end <= start:
            continue
        if len(possible) == 1 or chosen not in (ahead := begun_by(before + own)):
            break
        listed: dict[bytes, float] = defaultdict(float)  # two tokens may be spelled alike
        for rival in token.get("top_logprobs") or ():
            listed[folded(_bytes_of(rival))] += math.exp(rival["logprob"])
        own = folded(own)
        listed[own] = max(listed[own], math.exp(token["logprob"]))
        weights: dict[int, float] = {}
        for other, probability in listed.items():
            for place in (begun := begun_by(before + other) * (other != own)):
                weights[place] = weights.get(place, 0.0) + probability / len(begun)
        unlisted = set(possible) - weights.keys() - set(ahead)
        left = max(0.0, 1 - sum(listed.values())) / max(1, len(unlisted))
        weights |= dict.fromkeys(unlisted, min(left, *listed.values()))
        if not listed[own]:  # a server marks a probability that it does not know as -9999
            break
        total = listed[own] + sum(weights.values())
        for place, weight in weights.items():
            shares[place] += reached * weight / total
        reached *= listed[own] / total
        possible = ahead
    shares[chosen] += reached
    return shares


class ChatTeacher(RemoteTeacher):
    """Each request asks one question, with a schema that allows only its options, and for log-probabilities.

    A server that gives none teaches hard answers.
    """

    key_variable = "OPENAI_API_KEY"
    most_questions = 1

    def __init__(self, url: str, server_model: str | None = None, concurrency: int = 4) -> None:
        base = url.rstrip("/").removesuffix("/chat/completions")
        super().__init__(base, server_model, concurrency)
        if not server_model:
            raise ValueError(f"a chat API needs the model's name, as {setting('server_model')}")
        self.key += " chat"
        self._conceded: dict[str, int | None] = {}
        self._unconstrained: set[tuple[str, ...]] = set()  # the options whose schema the server has refused
        self._client = openai_client(base, self.api_key)

    def _characters(self, record: Record) -> int:
        return sum(len(_prompt(loads(record.state), question)) for question in record.questions)

    def _complete(self, prompt: str, names: list[str], conceded: dict[str, int | None]) -> Any:
        """Return the server's reply. What it has to do without for that, later requests do without too."""
        import openai

        properties = {"answer": {"type": "string", "enum": names}}
        schema = {"type": "object", "properties": properties, "required": ["answer"], "additionalProperties": False}
        wanted: dict[str, Any] = {
            "model": self.server_model,
            "messages": [{"role": "user", "content": prompt}],
            "response_format": {"type": "json_schema", "json_schema": {"name": "r", "strict": True, "schema": schema}},
            "logprobs": True,
            "top_logprobs": 20,
            "temperature": 0,
            "max_completion_tokens": _MOST_TOKENS,
            **({"response_format": None} if tuple(names) in self._unconstrained else {}),
            **conceded,
        }
        request = {name: value for name, value in wanted.items() if value is not None}
        try:
            reply = self._client.chat.completions.with_raw_response.create(**request).http_response
        except openai.APIConnectionError as error:
            raise RequestFailed(0, str(error)) from None
        except openai.APIStatusError as error:
            for words, changes in _CONCESSIONS if error.status_code in (400, 403, 422) else ():
                is_new = any(request.get(name) not in (None, value) for name, value in changes.items())
                if is_new and re.search(words, str(error), re.IGNORECASE):
                    return self._complete(prompt, names, conceded | changes)
            raise RequestFailed(error.status_code, str(error), error.response.headers) from None
        is_cut = "max_completion_tokens" in request and reply.json()["choices"][0].get("finish_reason") == "length"
        if is_cut and re.search("<think>|reasoning", reply.text):  # a model's reasoning counts against the limit
            return self._complete(prompt, names, conceded | {"max_completion_tokens": None})
        if "response_format" in conceded:
            self._unconstrained.add(tuple(names))
        self._conceded = self._conceded | {name: conceded[name] for name in conceded.keys() - {"response_format"}}
        return reply.json()

    def _request(self, state: Json, questions: Sequence[Question]) -> tuple[Answers, str | None]:
        (question,) = questions
        names = _names(question)
        try:
            reply = self._complete(_prompt(state, question), names, self._conceded)
            choice = reply["choices"][0]
            said = choice["message"].get("content") or choice["message"].get("refusal") or ""
            if (chosen := _named(said, names)) is None:
                raise RequestFailed(200, f"its reply to {show(question.name)} names no option: {show(said)}")
            tokens = (choice.get("logprobs") or {}).get("content") or []
            return [_shares(tokens, names, chosen)], reply.get("model")
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise RequestFailed(200, f"its reply is not a chat completion ({error!r:.100})") from None
