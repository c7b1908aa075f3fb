"""`export`: writes a model and its questions as ONNX, after checking the result against `Predictor`."""

import contextlib
import copy
import io
import itertools
import logging
import os
import random
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from typing_extensions import Unpack

from jev_dataset.display.results import Block, Result, paragraph
from jev_dataset.display.terminal import note
from jev_dataset.errors import JevWarning, setting, show, warn
from jev_dataset.io.outputs import PathLike, staged_folder
from jev_dataset.io.reading import parse_objects
from jev_dataset.keywords import checks_keywords
from jev_dataset.reader import Data, Reader
from jev_dataset.records.questions import bare_question
from jev_dataset.records.record import Record
from jev_dataset.records.schema import to_table
from jev_dataset.records.values import dumps, loads
from jev_dataset.tables.asking import DefaultQuestions, jev_questions
from jev_dataset.tables.convert import questions_alone
from jev_dataset.tables.settings import Questions, settings_of

from .. import ragged
from ..artifacts.export import GRAPH, TOKENIZER, Description
from ..artifacts.folder import POLICY_FILE, Artifacts
from ..artifacts.frequencies import FREQUENCIES_FILE
from ..artifacts.questions import QuestionSet
from ..backbones.errors import UnsupportedBackbone
from ..collator import JevCollator
from ..encoding.identity import question_key
from ..encoding.stats import TokenStats
from ..layouts.rendering import render
from ..options import Hub, ModelOptions, Opening
from ..packing import as_one_pack
from ..policy.policy import Policy
from ..predictor import Model, Predictor, split_names
from ..scorers.modes import answering
from ..scorers.onnx import OnnxScorer
from .graph import Graph
from .tokens import awkward_texts, blank_ids, cut_of, standalone_tokenizer

TOLERANCE = 1e-4
_OPSET = 20
_MADE_UP = 16
_OF_DATA = 1000
_BATCH = 8
_ONE_FILE = 1_900_000_000


@dataclass(repr=False)
class Exported(Result):
    """`error` is the largest gap to `Predictor`'s probabilities before any quantising, over `answers` answers.

    `has_guarantee` says whether the export has thresholds that were measured on it.
    """

    output: str
    columns: int
    answers: int
    error: float
    changed: int | None = None
    has_guarantee: bool = False

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _blocks(self) -> Iterator[Block]:
        text = f"Wrote {self.output}. On {self.answers:,} answers it is within {self.error:.1e} of Predictor"
        text += ", and decides alike."
        if self.changed is not None:
            text += f" Quantising to int8 then changed {self.changed:,} of those answers."
            text += " The guarantee does not hold for those weights, so the thresholds were left out."
        if not self.has_guarantee:
            text += " Every answer needs review until `calibrate` has measured thresholds on the export."
        yield paragraph(text)


def _template(defaults: DefaultQuestions, questions: PathLike | Questions | None) -> Record:
    """Return a record with the questions to build in."""
    asked = defaults.questions
    if questions is not None and (given := settings_of(questions)).state:
        asked = questions_alone(defaults.completed(given).questions)
    elif questions is not None:
        asked = jev_questions(given.questions)
    if not asked:
        raise ValueError(f"this model has no fixed questions of its own; give some with {setting('questions')}")
    return next(parse_objects([{"state": "a", "questions": asked}]))[0]


def _fitted(predictor: Predictor, template: Record, graph: type[Graph]) -> Predictor:
    """Return the same model with all questions in one sequence, and with room for them behind the longest state."""
    processor = copy.copy(predictor.processor)
    model = predictor.model
    longest = graph.longest_state(model, processor)
    settings = processor.settings = replace(processor.settings, max_len=1 << 30, max_state=longest, on_overflow="raise")
    parts = processor.assemble(to_table([template]))
    if losses := TokenStats.of(parts.table(processor.features)).losses():
        warn(losses)
    if settings.max_positions and processor.layout.reads_markers:
        room = settings.max_positions - int(parts.positions.max() - parts.state_sizes[0]) - parts.opening
        if room < settings.max_state:
            note(f"States are cut at {room:,} tokens, which is what the questions leave of the backbone's positions.")
            processor.settings = replace(settings, max_state=room)
    if model.device.type != "cpu" or model.backbone.dtype != torch.float32:
        model = copy.deepcopy(model).to("cpu", torch.float32)
    fitted = Predictor(model, processor)
    fitted.policy = predictor.policy
    fitted.question_set = predictor.question_set
    fitted.documents = predictor.documents
    return fitted


def _made_up_texts(template: Record, count: int, longest: int) -> list[str]:
    """Return texts of many lengths from the questions' own words.

    The last one passes the limit, if that is not costly.
    """
    texts = [
        text for question in template.questions for text in (question.instructions, *question.descriptions) if text
    ]
    names = [name.replace("_", " ") for question in template.questions for name in question.options]
    words = " ".join([*(render(loads(text)) for text in texts), *names]).split() or ["a"]
    rng = random.Random(0)
    sizes = [*(1 + number % 24 * 2 for number in range(count - 1)), min(longest + 1, 600)]
    return [" ".join(itertools.islice(itertools.cycle(words), at := rng.randrange(len(words)), at + n)) for n in sizes]


def _texts_of(data: Data, defaults: DefaultQuestions, hub: Hub) -> list[str]:
    reader = Reader(data, token=hub.token)
    reader.defaults = defaults
    reader.labels = "ignored"
    entries = reader.entries(reader.choose("validation"))
    return [render(loads(entry.record.state)) for entry in itertools.islice(entries, _OF_DATA)]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter. The exporter reports on its own insides, by printing, logging and warning."""
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


def _write_graph(graph: Graph, path: Path) -> None:
    config = graph.backbone.config
    ids = torch.ones(2, 5, dtype=torch.long)
    implementation = config._attn_implementation
    config._attn_implementation = "eager"
    try:
        with _quietly():
            program: Any = torch.onnx.export(
                graph.eval(),
                (ids, ids.clone()),
                input_names=["input_ids", "attention_mask"],
                output_names=["logits", "state_vector"],
                dynamic_shapes=[{0: "batch", 1: "tokens"}] * 2,
                dynamo=True,
                opset_version=_OPSET,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0][:200]
        raise UnsupportedBackbone(f"{config.model_type} cannot be exported to ONNX: {cause}") from None
    finally:
        config._attn_implementation = implementation
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold stack traces, with this machine's paths
    program.model.graph.metadata_props.clear()
    program.save(path, external_data=4 * sum(parameter.numel() for parameter in graph.parameters()) > _ONE_FILE)


def _describe(predictor: Predictor, template: Record, folder: Path) -> tuple[Description, np.ndarray | None]:
    """Write all but the graph and the policy. The table leads from the tokenizer file's ids to the model's."""
    processor = predictor.processor
    defaults = predictor.question_set.defaults
    tokenizer, table = standalone_tokenizer(processor)
    settings = processor.settings
    cut = cut_of(processor)
    tokenizer.save(str(folder / TOKENIZER))
    columns = defaults.table.state_columns if defaults.table and not isinstance(defaults.table.state, str) else None
    blank = blank_ids(tokenizer, processor, table)
    empty = tokenizer.encode(render(dict.fromkeys(columns, "")) if columns else " ").ids
    about = Description(
        questions={question.name: bare_question(question) for question in template.questions},
        prompt=processor.prompt.name,
        limit=cut.limit,
        frame=cut.limit - settings.max_state + processor.prompt.marker_in_limit,
        cut=f"{settings.truncate} {settings.max_state}",
        vocabulary=max(processor.vocab_size, tokenizer.get_vocab_size()) if table is None else len(table),
        unknown_id=processor.plain.unknown_id if table is None else -1,
        blank_ids=blank,
        blank_content=int(np.isin(empty, blank, invert=True).sum()),
    )
    about.save(folder, columns)
    is_own = about.questions == {
        name: bare_question(question) for name, question in predictor.question_set.by_name().items()
    }
    own_table = defaults.table and replace(defaults.table, questions=about.questions)
    questions = QuestionSet(defaults if is_own else DefaultQuestions(about.questions, own_table))
    documents = {name: text for name, text in predictor.documents.items() if name == FREQUENCIES_FILE}
    Artifacts(questions=questions, trained_on=None, documents=documents).save(folder)
    return about, table


def _store(folder: Path, policy: Policy, about: Description) -> None:
    from ..scorers.onnx_policy import with_decisions

    (folder / GRAPH).write_bytes(with_decisions(folder / GRAPH, policy, about))
    (folder / POLICY_FILE).write_text(policy.to_json(), encoding="utf-8")


def _check(predictor: Predictor, template: Record, texts: list[str], folder: Path) -> tuple[np.ndarray, float]:
    """Run the files, and refuse them if they differ. It returns `Predictor`'s probabilities and the largest gap."""
    logits = predictor.logits(to_table([template._replace(state=dumps(text)) for text in texts]))
    policy = predictor.policy
    shares = [of_question or [] for of_question in predictor.probabilities(logits)]
    outputs = ["probabilities", "needs_review", "familiarity"]
    probabilities, reviewed, familiarity = OnnxScorer(folder).run(texts, outputs)[0]
    wanted = np.concatenate(shares).reshape(len(texts), -1)
    name = predictor.model.backbone.config.model_type
    if not (error := float(np.abs(probabilities - wanted).max())) <= TOLERANCE:
        raise UnsupportedBackbone(f"{name} does not export exactly: its probabilities are off by {error:.1e}")
    keys = iter(zip(logits.columns.keys, map(max, shares), itertools.cycle(template.questions)))
    for text, state, decided, share in zip(texts, logits.states, reviewed, familiarity):
        # At the very edge of a threshold, rounding may decide.
        ends = [(state._replace(score=state.score + slack), slack) for slack in (TOLERANCE, -TOLERANCE)]
        is_alike = not policy.familiarity or (
            policy.familiarity.share(ends[1][0].score) - TOLERANCE
            <= share
            <= policy.familiarity.share(ends[0][0].score) + TOLERANCE
        )
        for needs_review, (key, top, question) in zip(decided, keys):
            allowed = {
                policy.review_reason(key, question.type, top + slack, nudged) is not None for nudged, slack in ends
            }
            is_alike &= needs_review in allowed or (needs_review and not any(map(str.isalnum, text)))
        if not is_alike:
            raise UnsupportedBackbone(f"{name} does not export exactly: it decides otherwise about {show(text)}")
    return wanted, error


@checks_keywords
def export(
    model: Model,
    output: PathLike,
    *,
    questions: PathLike | Questions | None = None,
    int8: bool = False,
    data: Data | None = None,
    **options: Unpack[ModelOptions],
) -> Exported:
    """Write a model with its questions and its policy as files that run on onnxruntime and tokenizers alone.

    Nothing is written unless the result is within 1e-4 of `Predictor` and decides as it does. It needs the extra
    `jev-dataset[onnx]`.

    Args:
        output: A new or empty folder.
        questions: The questions to build in, as for `load`. By default they are the model's own.
        int8: Quantise the weights, and count the answers that change. The result must be calibrated anew.
        data: Check on its first 1,000 states too. By default only texts made from the questions' words are used.
        options: For loading the model.

    >>> processors.export(model, "onnx").columns
    9
    """
    if not isinstance(split_names(model), str | os.PathLike | Predictor):
        raise ValueError("several models as one cannot be exported; export each, or a student that they have taught")
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if not find_spec(name)]:
        raise OSError(f"exporting needs {', '.join(missing)}: pip install 'jev-dataset[onnx]'")
    with staged_folder(output) as folder:
        predictor = Predictor.open(model, Opening.of(options))
        defaults = predictor.question_set.defaults
        graph_class = predictor.processor.method.graph_class()
        if graph_class is None:
            raise UnsupportedBackbone(f"the {predictor.processor.option_layout} layout cannot be exported to ONNX")
        if predictor.policy.offsets:
            raise UnsupportedBackbone(f"a model that was trained with {setting('class_weight')} cannot be exported yet")
        template = _template(defaults, questions)
        predictor = _fitted(predictor, template, graph_class)
        processor = predictor.processor
        counts = np.array([len(question.options) for question in template.questions])
        about, id_table = _describe(predictor, template, folder)
        texts = _made_up_texts(template, _MADE_UP * (4 if int8 and data is None else 1), processor.settings.max_state)
        texts = texts if data is None else [*_texts_of(data, defaults, Hub.of(options)), *texts[-2:]]
        texts += [*awkward_texts(processor), "", " \n\u200b"]
        with warnings.catch_warnings(), answering(predictor.model):
            warnings.simplefilter("ignore", JevWarning)
            batch = JevCollator(processor)([as_one_pack(processor.encode_batch(to_table([template])))])
            graph = graph_class(predictor.model, batch, cut_of(processor))
            graph.id_table = None if id_table is None else torch.from_numpy(id_table)
            for merge in processor.assemble(to_table([template])).columns.merges:
                graph.merge(merge)
            _write_graph(graph, folder / GRAPH)
        _store(folder, policy := predictor.policy, about)
        wanted, error = _check(predictor, template, texts, folder)
        exported = Exported(os.fspath(output), wanted.shape[1], len(texts) * len(counts), error)
        if int8:
            from .quantise import quantise

            quantise(folder / GRAPH)
            _store(folder, policy := replace(policy, measurements={}), about)
            both = wanted, OnnxScorer(folder).run(texts, ["probabilities"])[0][0]
            before, after = (
                ragged.argmaxima(probabilities.ravel(), np.tile(counts, len(texts))) for probabilities in both
            )
            exported.changed = int((before != after).sum())
        measured = (policy.measured(question_key(question), question.type) for question in template.questions)
        exported.has_guarantee = any(
            measurement.threshold is not None for by_cut in measured for measurement in by_cut.values()
        )
    return exported
