"""What asking any server takes: its key, its limits, waiting when told to, and knowing when to give up."""

import math
import os
import random
import threading
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from email.utils import parsedate_to_datetime
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from jev_dataset.display import note
from jev_dataset.errors import setting, show
from jev_dataset.records.questions import Question
from jev_dataset.records.record import Record, digest
from jev_dataset.records.values import Json, encode, loads

from ..backbones import public_name
from ..encoding.identity import as_asked
from ..encoding.prompts import render
from .teacher import Answers, Shares, Teacher

if TYPE_CHECKING:
    import openai

TIMEOUT = 120.0
_RETRIES = 4
_LONGEST_WAIT = 900  # seconds; a server that asks for more ends the job, which can be resumed
_OUTAGE = 16  # requests in a row that the server could not serve
_LONG_REFUSAL = 256  # and that it refused for any reason, once it has shown that it works
_AGREEING = 8
_LONG_JOB = 100  # requests
_CHARACTERS_A_TOKEN = 4
_AHEAD = 8  # records that wait for each request in flight


class Refused(Exception):
    """This record got no answer, though others may."""


class TooManyQuestions(Refused):
    pass


class RequestFailed(Exception):
    """One request failed. Its `status` is 0 if the server could not be reached."""

    def __init__(self, status: int, text: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(text)
        self.status = status
        self.headers = headers or {}

    @property
    def is_transient(self) -> bool:
        return self.status in (0, 408, 429) or self.status >= 500

    @property
    def wait(self) -> float | None:
        """Return the seconds that the server asks us to wait."""
        with suppress(KeyError, ValueError):
            return float(self.headers["retry-after-ms"]) / 1000
        with suppress(KeyError, ValueError):
            return float(self.headers["retry-after"])
        with suppress(KeyError, ValueError):
            return parsedate_to_datetime(self.headers["retry-after"]).timestamp() - time.time()
        return None


class RemoteTeacher(Teacher):
    """A refused key, an outage or endless refusals stop the job. Any other failure costs only its request.

    Each answer is stored as soon as it arrives, so that none is asked for twice.
    """

    key_variable: str
    most_questions = 64

    def __init__(self, url: str, server_model: str | None = None, concurrency: int = 4) -> None:
        super().__init__()
        if (parts := urlsplit(url)).username or parts.password or parts.query or parts.fragment:
            raise ValueError(f"a server's URL takes no password and no query; put the key in {self.key_variable}")
        if concurrency < 1:
            raise ValueError(f"{setting('concurrency')} must be at least 1, not {concurrency}")
        self.name = url + (f" ({server_model})" if server_model else "")
        self.key = str(
            digest(encode(server_model or url))
        )  # where the model is named, each shard may have its own server
        self.server_model = server_model
        self.api_key = os.environ.get(self.key_variable, "").strip()
        self._concurrency = concurrency
        self._lock = threading.Lock()
        self._limits: list[int] = []
        self._unserved = 0
        self._refused = 0
        self._has_answered = False
        self._not_before = 0.0
        self._stopped = threading.Event()
        self._cause: Exception | None = None

    @abstractmethod
    def _request(self, state: Json, questions: Sequence[Question]) -> tuple[Answers, str | None]:
        """Make one request. Return each question's probabilities, or None if it is refused, and the model's name."""

    @property
    def model_name(self) -> str:
        return public_name(self.version or self.server_model or "a server")

    def _characters(self, record: Record) -> int:
        """Return about how much text the requests for a record hold."""
        return len(record.state) + len(encode([question[2:5] for question in record.questions]))

    def announce(self, sample: Sequence[Record], total: int | None) -> None:
        asked = [record for record in sample if record.questions]
        scale = (total or 1000) / max(1, len(sample))
        requests = scale * sum(math.ceil(len(record.questions) / self.most_questions) for record in asked)
        tokens = scale * sum(map(self._characters, asked)) / _CHARACTERS_A_TOKEN
        if requests >= _LONG_JOB:
            records = f"The {total:,}" if total else "Each 1,000"
            cost = f"about {requests:,.0f} requests and {float(f'{tokens:.2g}'):,.0f} input tokens"
            note(f"{records} records take {cost}, less whatever an earlier run has done.")

    def _has_too_many(self, failure: RequestFailed) -> bool:
        """Tell whether a request might succeed with fewer questions."""
        return failure.status == 413

    def _consequence(self, failure: RequestFailed) -> Exception:
        """Return what a request's last failure means: the end of the job, or only of its record."""
        text = str(failure).replace(self.api_key, "[the key]") if self.api_key else str(failure)  # a server may echo it
        if failure.status in (401, 403):
            is_unset = " (it is not set)" * (not self.api_key)
            return OSError(f"{self.name} refused the key in {self.key_variable}{is_unset}: {text}")
        if (failure.wait or 0) > _LONGEST_WAIT:
            return OSError(f"{self.name} asks for a pause of {failure.wait:,.0f} seconds, so run the job again then")
        self._refused += 1
        self._unserved += failure.is_transient
        if (
            failure.status in (402, 404, 405)
            or 300 <= failure.status < 400
            or self._refused >= (_LONG_REFUSAL if self._has_answered or self.recalled else 2 * _OUTAGE)
            or self._unserved >= _OUTAGE
            or (failure.status == 0 and not self._has_answered)
        ):
            return OSError(f"{self.name} does not answer: {text}")
        return TooManyQuestions(text) if self._has_too_many(failure) else Refused(text)

    def _ask(self, state: Json, questions: Sequence[Question]) -> Answers:
        """Make a request, again if it fails for a passing cause. A wait that the server asks for holds for all."""
        attempt = 0
        while True:
            while (pause := self._not_before - time.monotonic()) > 0 and not self._stopped.wait(pause):
                pass
            if self._stopped.is_set():
                raise self._cause or OSError("the job has ended")
            try:
                answers, version = self._request(state, questions)
            except RequestFailed as failure:
                wait = failure.wait if failure.is_transient else None
                self._not_before = max(self._not_before, time.monotonic() + (wait or 0))
                if not failure.is_transient or attempt == _RETRIES or (wait or 0) > _LONGEST_WAIT:
                    raise self._consequence(failure) from None
                self._stopped.wait(random.uniform(0.4, 0.5) * 2**attempt if wait is None else 0)
                attempt += 1
            else:
                self._hold_to(version)
                self._unserved = 0
                self._refused = 0
                self._has_answered = True
                return answers

    def _hold_to(self, version: str | None) -> None:
        """Refuse to mix the answers of two models in one job."""
        with self._lock:
            if version and (self.version or version) != version:
                advice = f"Ask for that one with {setting('server_model')}, or choose another output"
                raise ValueError(
                    f"{self.name} now answers with {version!r}, but the job has answers of {self.version!r}. {advice}"
                )
            self.version = self.version or version

    def _note_limit(self, most: int, asked: int) -> None:
        """Learn the server's limit. One that a record meets may be that of its size, so several in a row must."""
        with self._lock:
            if most < self.most_questions:
                self._limits.append(most)
            elif asked > max(self._limits, default=asked):
                self._limits = []
            if len(self._limits) >= _AGREEING:
                self.most_questions = max(self._limits)
                self._limits = []

    def _answer(self, record: Record) -> tuple[Answers, str, bool]:
        """Return the probabilities, why any are missing, and whether all were known already."""
        key = digest(encode([self.name, record.state, as_asked(record.questions)]))
        stored = self.journal.recall(key, record)
        answers: list[Shares | None] = stored[0] if stored else [None] * len(record.questions)
        missing = [place for place, shares in enumerate(answers) if shares is None]
        asked = len(missing)
        state = loads(record.state)
        most = self.most_questions
        reason = ""
        while places := missing[:most]:
            questions = [record.questions[place] for place in places]
            try:
                given = self._ask(state if isinstance(state, dict | list) else render(state), questions)
            except Refused as error:
                if len(places) > 1 and isinstance(error, TooManyQuestions):
                    most = (len(places) + 1) // 2
                else:
                    reason = reason or str(error)
                    missing = missing[most:]
                continue
            except Exception as error:
                self._cause = self._cause or error
                self._stopped.set()
                raise
            for place, shares in zip(places, given):
                answers[place] = shares
                if shares is None:
                    reason = reason or f"the server refused {show(record.questions[place].name)}"
            self.journal.store([(key, record, answers)], version=self.version)
            missing = missing[most:]
        if not reason:
            self._note_limit(most, asked)
        return answers, reason, bool(answers) and not asked

    def answers(self, records: Iterable[Record]) -> Generator[Answers, None, None]:
        stored_version = self.journal.fact("version")
        self._hold_to(stored_version if isinstance(stored_version, str) else None)
        self._stopped.clear()
        waiting: deque[Future[tuple[Answers, str, bool]]] = deque()

        def oldest() -> Answers:
            answers, reason, was_known = waiting.popleft().result()
            self.recalled += was_known
            return self._count(answers, reason)

        pool = ThreadPoolExecutor(self._concurrency)
        try:
            for record in records:
                waiting.append(pool.submit(self._answer, record))
                if len(waiting) >= _AHEAD * self._concurrency:
                    yield oldest()
            while waiting:
                yield oldest()
        finally:
            self._stopped.set()
            pool.shutdown(cancel_futures=True)


def openai_client(base: str, key: str | None) -> "openai.OpenAI":
    """Return the official client. Only OpenAI itself gets the other headers that it takes from the environment."""
    if not find_spec("openai"):
        raise OSError("asking this API needs openai: pip install 'jev-dataset[teacher]'")
    import openai

    key = key or "none"  # it wants one even for a server that needs none
    custom = (line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines())
    ambient = [] if urlsplit(base).hostname == "api.openai.com" else ["OpenAI-Organization", "OpenAI-Project", *custom]
    headers: dict[str, Any] = {name: openai.omit for name in ambient if name and name.lower() != "authorization"}
    return openai.OpenAI(
        api_key=key,
        base_url=base,
        max_retries=0,
        timeout=TIMEOUT,
        default_headers=headers | {"Authorization": f"Bearer {key}"},
        http_client=openai.DefaultHttpxClient(follow_redirects=False),
    )
