"""A System One server, through its official client."""

import re
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from jev_dataset.errors import JevError, show
from jev_dataset.io.dialects.side_maps import answer_distribution
from jev_dataset.records.labels import distribution
from jev_dataset.records.questions import Question, bare_question
from jev_dataset.records.values import Json, JsonObject

from .journal import Shares
from .remote import TIMEOUT, Refused, RemoteTeacher, RequestFailed

_PINNED = re.compile(r"pinned to '(.+?)'; requested")
_TOO_MANY = re.compile(
    r"questions.*(at most|too many|max|limit|more than)|(at most|too many|max|limit|more than).*questions"
)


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

    def _request(self, state: Json, questions: Sequence[Question]) -> tuple[list[Shares], str | None]:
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
