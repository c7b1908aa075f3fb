"""`Predictor`: requests in, System One responses out."""

import copy
import itertools
import math
import os
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, overload

import numpy as np
import pandas as pd
import pyarrow as pa
from datasets import Dataset, IterableDataset
from typing_extensions import Unpack

from jev_dataset.display import paced
from jev_dataset.errors import JevError, pick, setting, show, warn
from jev_dataset.io.edited import holds_rows, in_arrow, settled
from jev_dataset.io.outputs import PathLike, refuse_overwrite, writing
from jev_dataset.io.reading import Entry, parse_objects
from jev_dataset.reader import Purpose, Reader
from jev_dataset.records.record import Record, Split, id_of, in_parts, to_tables
from jev_dataset.records.values import Json, JsonObject, dumps

from . import ragged
from .artifacts.folder import Artifacts, move_in, read_documents, read_members, write_files
from .artifacts.policy import Answer, Policy, Response
from .artifacts.states import TrainedOn
from .backbones import OURS, Kind, is_url, kind_of
from .encoding.identity import question_key
from .encoding.stats import TokenStats
from .options import EncodingOptions, Loading, LoadingOptions, ModelArguments
from .scorers.base import Logits, Scorer, for_members
from .scorers.ensemble import Ensemble
from .scorers.onnx import download_export, open_export
from .scorers.tabular import Examples, with_answers
from .scorers.unlearnt import NeutralScores, QuestionWarnings

if TYPE_CHECKING:
    from .model import PackedDecisionModel
    from .processor import JevProcessor

Records = Split | Iterable[Json]
_RECORDS = 256


class PredictorOptions(LoadingOptions, EncodingOptions, total=False):
    """The keywords of `Predictor.from_pretrained`. Any other goes to transformers, as these two do."""

    device_map: str | Mapping[str, str | int]
    quantization_config: object


def _is_column(value: object) -> bool:
    """Tell whether a value may hold a cell of each row, as those of a batch and of `DataFrame.to_dict` do."""
    return pd.api.types.is_list_like(value) and not (isinstance(value, Mapping) and str in map(type, value))


class Predictor:
    """Answers records, with the packing, the attention and the tokens that training used.

    Args:
        model: A `PackedDecisionModel`, with or without an adapter, and then its `processor`; or a `Scorer` alone.
        budget: Tokens in one forward pass. The default suits the model's device.

    A model from `train` remembers its `questions`, so a request may be a text or `{"state": ...}` alone. Each
    answer says whether it `needs_review`, and gives the `review_reason`.

    >>> predict = processors.Predictor.from_pretrained(model)
    >>> angry = {"type": "noul", "instructions": "Is the customer angry?"}
    >>> response = predict({"state": "I am furious.", "questions": {"angry": angry}})
    >>> 0 <= response["answers"]["angry"]["noul"] <= 1
    True
    >>> list(predict("I am furious.")["answers"])
    ['team', 'angry', 'urgency']
    """

    examples: Examples | None = None

    def __init__(
        self, model: "PackedDecisionModel | Scorer", processor: "JevProcessor | None" = None, budget: int | None = None
    ) -> None:
        if isinstance(model, Scorer):
            self.scorer = model
        elif processor is None:
            raise TypeError("a model needs its processor to answer")
        else:
            self.scorer = processor.method.scorer_class()(model, processor, budget)
        artifacts = self.scorer.artifacts
        self.name = os.path.basename(os.path.abspath(self.scorer.place))
        self.policy = artifacts.policy
        self.question_set = artifacts.questions
        self.documents: dict[str, str] = {}
        self._warnings = QuestionWarnings()
        self._neutral = NeutralScores()

    @property
    def model(self) -> "PackedDecisionModel":
        return self.scorer.model

    @property
    def processor(self) -> "JevProcessor":
        return self.scorer.processor

    @property
    def policy(self) -> Policy:
        """Return how logits become answers.

        It was measured on certain weights, so it is dropped once they are trained.
        """
        if self._policy_at != self.scorer.updates:
            if self._policy.temperatures or self._policy.thresholds:
                warn("The weights have changed, so the temperatures and thresholds were dropped. Calibrate again.")
            self.policy = Policy(debias=self._policy.debias)
        return self._policy

    @policy.setter
    def policy(self, policy: Policy) -> None:
        self._policy = policy
        self._policy_at = self.scorer.updates

    @property
    def trained_on(self) -> TrainedOn:
        """Return the states that the model has learnt from."""
        trained_on = self.scorer.artifacts.trained_on
        return TrainedOn(is_whole=False) if trained_on is None else trained_on

    @property
    def artifacts(self) -> Artifacts:
        """Return all that is saved beside the weights."""
        return Artifacts(self.policy, self.question_set, self.trained_on, self.documents)

    @property
    def questions(self) -> JsonObject | None:
        """Return the questions that the model was trained on, if they were a stable set."""
        return self.question_set.defaults.questions

    @classmethod
    def from_pretrained(
        cls,
        name: "Model",
        device: str | None = None,
        budget: int | None = None,
        *,
        token_budget: int | None = None,
        debias: bool | None = None,
        autocast: str | None = None,
        **options: Unpack[PredictorOptions],
    ) -> "Predictor":
        """Open a folder or a Hub id. An adapter is merged into its base, and an export runs without torch.

        An untrained backbone answers zero-shot, and a causal language model needs an `option_layout` for that.
        A list of models, or "A+B", answers as one, by the sum of their log-probabilities. `debias` is as for
        `with_debias`.
        `token_budget`, or `budget`, is the tokens in one forward pass.
        With `autocast` set to "bfloat16" or "float16", the backbone multiplies in 16 bits.
        `max_len`, `max_state`, `max_option`, `truncate` and `on_overflow` override the processor's own.
        """
        for_weights = {key: value for key, value in options.items() if key not in EncodingOptions.__annotations__}
        encoding = pick(EncodingOptions, options)
        return cls.open(
            name,
            ModelArguments(Loading.of_all(for_weights), encoding, device, token_budget or budget, debias, autocast),
        )

    @classmethod
    def open(cls, model: "Model", model_args: ModelArguments) -> "Predictor":
        """Return the predictor for whatever a function takes as its `model`."""
        model = split_names(model)
        if isinstance(model, Predictor):
            if unused := model_args.changes():
                raise ValueError(f"{', '.join(unused)} cannot apply to a Predictor that is already loaded")
            predictor = model.with_budget(model_args.token_budget) if model_args.token_budget else model
        elif isinstance(model, str | os.PathLike):
            predictor = cls._read(model, replace(model_args, debias=None))
        else:
            predictor = cls(Ensemble(list(map(cls.open, model, for_members(model, model_args)))))
        return predictor if model_args.debias is None else predictor.with_debias(model_args.debias)

    @classmethod
    def _read(cls, name: PathLike, model_args: ModelArguments) -> "Predictor":
        kind = kind_of(name, model_args.hub)
        if kind is Kind.EXPORT:
            predictor = cls(open_export(download_export(name, model_args), model_args.token_budget))
            predictor.name = os.path.basename(os.path.abspath(name))
        elif kind is Kind.ENSEMBLE:
            is_local = os.path.isdir(name) and not model_args.hub.subfolder
            members = [
                cls._read(Path(name, folder), model_args) if is_local else cls._read(name, model_args.within(folder))
                for folder in read_members(name, model_args.hub)
            ]
            predictor = cls(Ensemble(members, Artifacts.read(name, model_args.hub), os.fspath(name)))
        else:
            from .scorers.packed import load_scorer  # it imports torch

            predictor = cls(load_scorer(name, kind, model_args))
        if kind in OURS:
            predictor.documents = read_documents(name, model_args.hub)
        return predictor

    def with_debias(self, debias: bool) -> "Predictor":
        """Return a predictor that subtracts the scores on neutral states, or one that gives the raw scores.

        Only questions that the model has not learnt are affected. Their thresholds were measured the other way, so
        they are dropped.
        """
        other = self.copy()
        other.scorer = self.scorer.with_debias(debias)
        measurements = self.policy.measurements
        if debias != self.policy.debias and (self.scorer.bias_shares or other.scorer is not self.scorer):
            learnt = filter(self.artifacts.has_learnt, self.question_set.by_name().values())
            measurements = {key: measurements[key] for key in map(question_key, learnt) if key in measurements}
            if len(measurements) < len(self.policy.measurements):
                warn(f"Some thresholds were measured with {setting('debias', str(not debias))}, so they are dropped.")
        other.policy = replace(self.policy, debias=debias, measurements=measurements)
        return other

    def with_budget(self, budget: int) -> "Predictor":
        other = self.copy()
        other.scorer = self.scorer.with_budget(budget)
        return other

    def save_pretrained(self, directory: str | os.PathLike[str]) -> None:
        """Save the model and its processor, with this predictor's calibration and questions.

        It takes the place of any model of ours in that folder, and other files stay.
        """
        folder = Path(directory)
        folder.mkdir(parents=True, exist_ok=True)
        with writing(folder), tempfile.TemporaryDirectory(".partial", ".model.", folder) as scratch:
            staging = Path(scratch)
            self.scorer.save(staging)
            self.artifacts.save(staging)
            write_files(staging, self.scorer.policy_files(staging, self.policy))
            if (staging / "adapter_config.json").exists():
                refuse_overwrite(folder, [self.scorer.place])  # an adapter needs its base
            move_in(staging, folder)

    def copy(self) -> "Predictor":
        """Return another predictor on the same model, whose own attributes may be changed."""
        return copy.copy(self)

    def explaining(self, explain: bool = True) -> "Predictor":
        """Return a predictor whose answers have their `evidence`."""
        if not explain:
            return self
        other = self.copy()
        other.scorer = self.scorer.explaining()
        return other

    def _checked(self, raw: Logits, reverse: bool = False) -> Logits:
        """Return the logits as they were asked, without the model's bias, and with each state's familiarity."""
        if not np.isfinite(raw.values).all():
            raise ValueError("the model gave logits that are not finite; its training may have diverged")
        self._warnings.warn_of_new(self.question_set, raw.columns, raw.untrained)
        self._warnings.warn_of_twins(raw.columns)
        self._warnings.warn_of_wording(self.question_set, raw)
        logits = raw.as_asked().with_offsets(self.policy.offsets)
        if self.scorer.bias_shares and self.policy.debias:
            bias = self._neutral.bias(logits, self.scorer, self.scorer.bias_shares, self.artifacts, reverse)
            logits = logits._replace(values=logits.values - bias)
        if logits.vectors is not None and (familiarity := self.policy.familiarity):
            scores = familiarity.scores(logits.vectors).tolist()
            states = [state._replace(score=familiar) for state, familiar in zip(logits.states, scores)]
            logits = logits._replace(states=states)
        return logits

    def logits(self, table: pa.Table, first_record: int = 0, reverse: bool = False) -> Logits:
        """Return a table's logits, before any temperature. `reverse` shows unordered options last to first."""
        return self._checked(self.scorer.score(table, first_record, reverse), reverse)

    def stream_logits(self, tables: Iterable[pa.Table]) -> Iterator[Logits]:
        """Yield `logits` for each table, with one warning at the end that totals whatever did not fit."""
        stats = TokenStats()
        for table in tables:
            logits = self.logits(table, stats.processed)
            stats += logits.stats
            yield logits
        if stats.losses():
            warn(stats.losses())

    def probabilities(self, logits: Logits) -> list[list[float] | None]:
        """Return each question's calibrated probabilities, or None if it was skipped."""
        counts = logits.columns.option_counts
        flat = np.exp(self.policy.log_probs(logits.values, counts, logits.columns.kinds, logits.columns.keys)).tolist()
        spans = zip(itertools.pairwise(ragged.offsets_of(counts).tolist()), logits.answered.tolist())
        return [flat[start:stop] if kept else None for (start, stop), kept in spans]

    def _response(self, answers: dict[str, Answer], tokens: int, extra: str | None) -> Response:
        response = Response(model=self.name, answers=answers, usage={"input_tokens": tokens, "output_tokens": 0})
        if (own_id := id_of(extra)) is not None:
            response["id"] = own_id
        return response

    def _responses(self, logits: Logits, extras: list[Any]) -> Iterator[Response]:
        which, questions = logits.columns.distinct_questions
        policy = self.policy
        nearest = self.examples and logits.vectors is not None and iter(self.examples.nearest(logits.vectors))
        evidence = logits.evidence or itertools.repeat(None)
        asked = zip(
            map(questions.__getitem__, which.tolist()), logits.columns.keys, self.probabilities(logits), evidence
        )
        for count, tokens, extra, state in zip(
            logits.columns.question_counts, logits.tokens.tolist(), extras, logits.states
        ):
            response = self._response({}, tokens, extra)
            for question, key, shares, quoted in itertools.islice(asked, count):
                if shares:
                    answer = response["answers"][question.name] = policy.answer(question, key, shares, state)
                    if quoted is not None:
                        answer["evidence"] = quoted
            if state.cut:
                response["cut"] = True
            if policy.familiarity and state.score < math.inf:
                response["familiarity"] = policy.familiarity.share(state.score)
            if nearest:
                response["examples"] = next(nearest)
            yield response

    def responses(self, logits: Logits) -> Iterator[Response]:
        return self._responses(logits, logits.columns.table["extra"].to_pylist())

    def _ask(self, record: JsonObject) -> JsonObject:
        if not (self.questions or record.get("questions")) and record.get("state") is not None:
            raise JevError("no questions", "this model has no fixed questions of its own, so a request must bring some")
        return self.question_set.defaults.ask(record, labelled=False)

    def _tables(self, records: Records) -> Iterator[pa.Table]:
        """Return small tables, from a loaded data set or stream, from records in any dialect, or from texts."""
        if isinstance(records, Dataset | IterableDataset) and holds_rows(records):
            return map(settled, in_parts(in_arrow(records).iter(_RECORDS)))
        if isinstance(records, str | Mapping | pd.DataFrame):  # whose letters or keys would be answered as texts
            raise TypeError(
                f"`stream` takes a Dataset, or an iterable of records or texts, and no {type(records).__name__}"
            )
        requests = ({"state": record} if isinstance(record, str) else record for record in records)
        return to_tables(parse_objects(requests, asking=self._ask))

    def in_place(self, entries: Iterable[Entry]) -> Iterator[Response]:
        """Yield a response for every entry. A bad one gets no answer, and `skipped` says why."""
        waiting: deque[Entry] = deque()

        def good() -> Iterator[tuple[Record, int]]:
            for entry in entries:
                waiting.append(entry)
                if not isinstance(entry.result, JevError) or entry.result.fatal:
                    yield entry.record, entry.size

        def skipped() -> Iterator[Response]:
            while waiting and isinstance(error := waiting[0].result, JevError):
                waiting.popleft()
                yield {
                    **self._response({}, 0, dumps({"id": cast(Json, error.id)})),
                    "skipped": f"{error.cause}: {error.detail}",
                }

        for logits in self.stream_logits(paced(to_tables(good()))):
            for response in self.responses(logits):
                yield from skipped()
                asked = waiting.popleft().record.questions
                if missing := [question.name for question in asked if question.name not in response["answers"]]:
                    response["skipped"] = f"question does not fit, even alone: {show(missing)}"
                yield response
        yield from skipped()

    def _frame(self, frame: pd.DataFrame) -> pd.DataFrame:
        reader = Reader(frame, None, Purpose(self.question_set.defaults, "ignored"), on_error="skip")
        responses = list(self.in_place(reader.entries("train", keeps_bad=True))) if len(frame) else []
        return with_answers(frame, responses, self.question_set.by_name())

    def parse(self, request: str | Mapping[str, Json]) -> tuple[Record, int]:
        """Return a request as a record, with its size."""
        return next(
            parse_objects([{"state": request} if isinstance(request, str) else dict(request)], asking=self._ask)
        )

    def answer(self, requests: Sequence[tuple[Record, int]]) -> list[Response]:
        """Return the responses to parsed requests."""
        if len(requests) == 1 and (logits := self.scorer.score_one(requests[0][0])):
            return list(self._responses(self._checked(logits), [requests[0][0].extra]))
        return [response for logits in self.stream_logits(to_tables(requests)) for response in self.responses(logits)]

    def stream(self, records: Records) -> Iterator[Response]:
        """Yield one response a record, in order and in bounded memory."""
        for logits in self.stream_logits(self._tables(records)):
            yield from self.responses(logits)

    @overload
    def __call__(self, records: str | Mapping[str, Json], *, explain: bool = False) -> Response: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, records: pd.DataFrame, *, explain: bool = False) -> pd.DataFrame: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, records: Records, *, explain: bool = False) -> list[Response]: ...

    def __call__(
        self, records: str | Mapping[str, Json] | pd.DataFrame | Records, *, explain: bool = False
    ) -> Response | list[Response] | pd.DataFrame:
        """Return the response to one record or text; for a list or a data set of them, a list of responses.

        A DataFrame comes back with the answers as new columns. A row that cannot be read stays, with the reason.
        With `explain`, each answer has its `evidence`: the passages that it rests on, heaviest first.
        """
        if explain:
            return self.explaining()(records)
        if isinstance(records, pd.DataFrame):
            return self._frame(records)
        if not isinstance(records, str | Mapping):
            return list(self.stream(records))
        try:
            request = self.parse(records)
        except JevError as error:
            if isinstance(records, str) or not records or not all(map(_is_column, records.values())):
                raise
            advice = "Give a DataFrame, a Dataset or a list of records"
            raise JevError("a dict of columns", f"{advice}. A dict is one record, and as that: {error.cause}") from None
        return self.answer([request])[0]


Model = PathLike | Predictor | Sequence[PathLike | Predictor]


def split_names(model: Model) -> Model:
    """Return the names in `A+B`, and any other model as it is. A path that exists is never split, and nor is a URL."""
    if isinstance(model, str) and "+" in model and not is_url(model) and not os.path.exists(model):
        return model.split("+")
    return model
