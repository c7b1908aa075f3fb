"""A System One server, through its official client."""

import os
import re
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from jev_dataset.errors import setting
from jev_dataset.records.values import Json, JsonObject

from .remote import Refused, RemoteTeacher, TooManyQuestions

KEY = "TYPESAFE_API_KEY"
_RETRIES = 4
_PATIENCE = 900.0  # the client's own 30 seconds would cut a long Retry-After short
_TIMEOUT = 120.0
_OUTAGE = 16  # requests in a row that the server could not serve
_LONG_REFUSAL = 256  # and that it refused for any reason, once it has shown that it works
_PINNED = re.compile(r"pinned to '(.+?)'; requested")
_TOO_MANY = re.compile(
    r"questions.*(at most|too many|max|limit|more than)|(at most|too many|max|limit|more than).*questions"
)


class ServerTeacher(RemoteTeacher):
    """A refused key, an outage or endless refusals stop the job. Any other failure costs only its record."""

    def __init__(self, url: str, server_model: str | None = None, concurrency: int = 4) -> None:
        super().__init__()
        if not find_spec("typesafe_sdk"):
            raise OSError("asking a server needs typesafe-sdk: pip install 'jev-dataset[teacher]'")
        import typesafe_sdk as sdk

        if (parts := urlsplit(url)).username or parts.password or parts.query or parts.fragment:
            raise ValueError(f"a server's URL takes no password and no query; put the key in {KEY}")
        if concurrency < 1:
            raise ValueError(f"{setting('concurrency')} must be at least 1, not {concurrency}")
        base = url.rstrip("/").removesuffix("/systemone").removesuffix("/v1")
        self.name = base + (f" ({server_model})" if server_model else "")
        self.concurrency = concurrency
        self._key = os.environ.get(KEY, "").strip()
        self._model = server_model
        self._may_adopt = not server_model
        self._unserved = 0
        self._refused = 0
        self._has_answered = False
        retry = sdk.RetryPolicy(max_retries=_RETRIES, timeout=_PATIENCE)
        try:  # the client wants a key even for a server that needs none, and `transformers serve` cannot decompress
            self._client = sdk.TypeSafeClient(
                api_key=self._key or "none", base_url=base, retry=retry, timeout=_TIMEOUT, compression=False
            )
        except sdk.TypeSafeError as error:
            raise ValueError(f"{KEY} cannot be used: {error}") from None

    def _ask(self, state: Json, questions: JsonObject) -> Mapping[str, Any]:
        import typesafe_sdk as sdk

        request: Any = {"state": state, "questions": questions, "model": self._model}
        try:
            response = self._client.system_one(**request)
        except sdk.TypeSafeError as error:
            status = getattr(error, "status", 0)
            lost = isinstance(error, sdk.TypeSafeAPIConnectionError)
            text = str(error).replace(self._key, "[the key]") if self._key else str(error)  # a server may echo it
        else:
            reply = response.raw_http_response.json()
            if isinstance(reply, dict) and isinstance(answers := reply.get("answers"), dict) and answers:
                self._unserved = 0
                self._refused = 0
                self._has_answered = True
                return answers
            status = 200
            lost = False
            text = "its reply has no `answers`"
        if self._may_adopt and (pinned := _PINNED.search(text)) and pinned[1] != request["model"]:
            self._model = pinned[1]  # `transformers serve` answers only to the name that it was started with
            return self._ask(state, questions)
        if status in (401, 403):
            raise OSError(f"{self.name} refused the key in {KEY}{' (it is not set)' * (not self._key)}: {text}")
        self._refused += 1
        self._unserved += lost or status == 429 or status >= 500
        if (
            status in (402, 404, 405)
            or 300 <= status < 400
            or self._refused >= (_LONG_REFUSAL if self._has_answered or self.recalled else 2 * _OUTAGE)
            or _PINNED.search(text)
            or self._unserved >= _OUTAGE
            or (lost and not self._has_answered)
        ):
            raise OSError(f"{self.name} does not answer: {text}")
        raise (
            TooManyQuestions if status == 413 or (status in (400, 422) and _TOO_MANY.search(text.lower())) else Refused
        )(text)
