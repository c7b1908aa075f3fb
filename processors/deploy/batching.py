"""Requests wait in a queue, and its thread answers whatever has gathered there as a batch."""

import asyncio
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from starlette.exceptions import HTTPException

from jev_dataset.records.record import Record

from ..artifacts.policy import Response
from ..encoding.identity import question_key
from ..predictor import Predictor

MOST_OPTIONS = 4096
MOST_CHARACTERS = 1 << 18
_SMALL_OPTIONS = 128
_SMALL_CHARACTERS = 1 << 13
MOST_WAITING = 256
_BATCH = 64
_BATCH_BYTES = 1 << 16  # a long state would hold up the short ones beside it


def is_large(record: Record, built_in: Collection[str]) -> bool:
    """Tell whether a request belongs in the slow queue, and refuse one that passes a limit.

    Args:
        built_in: The keys of the model's own questions, which do not count.
    """
    questions = [question for question in record.questions if question_key(question) not in built_in]
    options = sum(len(question.options) for question in questions)
    texts = (text for asked in questions for text in (asked.instructions, *asked.options, *asked.descriptions))
    characters = sum(map(len, filter(None, texts)))
    for count, limit, unit in [(options, MOST_OPTIONS, "options"), (characters, MOST_CHARACTERS, "characters")]:
        if count > limit:
            raise HTTPException(413, f"the questions have {count:,} {unit} in all, and the limit is {limit:,}")
    return options > _SMALL_OPTIONS or characters + len(record.state) > _SMALL_CHARACTERS


class Abandoned(Exception):
    """Nobody waits for the batch any longer."""


@dataclass(eq=False)
class Job:
    record: Record
    size: int
    explain: bool
    result: asyncio.Future[Response | Exception | None]  # None once the client has gone

    def settle(self, result: Response | Exception | None) -> None:
        if not self.result.done():
            self.result.set_result(result)


class Batcher:
    """A request never waits for company, so a lone one is answered at once."""

    def __init__(self, predictor: Predictor, on_batch: Callable[[int], None]) -> None:
        self._predictor = predictor
        self._on_batch = on_batch
        self._waiting: dict[Job, None] = {}
        self._running: list[Job] = []
        self._changed = threading.Condition()
        self._is_open = True
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, job: Job) -> None:
        with self._changed:
            self._waiting[job] = None
            self._changed.notify()

    def withdraw(self, job: Job) -> None:
        with self._changed:
            self._waiting.pop(job, None)
        job.settle(None)

    def check_wanted(self) -> None:
        """Raise `Abandoned` in this batcher's own thread, once all the clients of its batch have gone."""
        if threading.current_thread() is self._thread and all(job.result.done() for job in self._running):
            raise Abandoned

    def close(self) -> None:
        with self._changed:
            self._is_open = False
            self._changed.notify()
        self._thread.join()

    def _take(self) -> list[Job]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or not self._is_open)
            jobs = list[Job]()
            size = 0
            for job in self._waiting:
                size += len(job.record.state)
                if jobs and (len(jobs) == _BATCH or size > _BATCH_BYTES or job.explain != jobs[0].explain):
                    break
                jobs.append(job)
            for job in jobs:
                del self._waiting[job]
        return jobs

    def _answers(self, jobs: list[Job]) -> Iterator[Response | Exception]:
        """Answer a batch. If a batch fails, its halves are tried, until the bad request is alone."""
        try:
            yield from self._predictor.explaining(jobs[0].explain).answer([(job.record, job.size) for job in jobs])
        except Abandoned as error:
            yield from [error] * len(jobs)
        except Exception as error:
            half = len(jobs) // 2
            yield from [*self._answers(jobs[:half]), *self._answers(jobs[half:])] if half else [error]

    def _work(self) -> None:
        def settle(jobs: list[Job], results: list[Response | Exception]) -> None:
            for job, result in zip(jobs, results, strict=True):
                job.settle(result)

        while jobs := self._take():
            self._running = jobs
            self._on_batch(len(jobs))
            jobs[0].result.get_loop().call_soon_threadsafe(settle, jobs, list(self._answers(jobs)))
