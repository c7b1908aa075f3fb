"""`export`: writes a model as ONNX, after checking the result against `Predictor`, or as a GGUF file."""

import contextlib
import copy
import io
import itertools
import logging
import os
import random
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from typing_extensions import Unpack

from jev_dataset.display import Block, Result, note, paragraph
from jev_dataset.errors import JevWarning, checks_keywords, setting, show, warn
from jev_dataset.io.outputs import PathLike, staged_folder
from jev_dataset.io.reading import parse_objects
from jev_dataset.reader import Data, Purpose, Reader
from jev_dataset.records.questions import bare_question
from jev_dataset.records.record import Record, in_parts, to_table
from jev_dataset.records.values import JsonObject, dumps, loads
from jev_dataset.tables.asking import DefaultQuestions, jev_questions
from jev_dataset.tables.convert import questions_alone
from jev_dataset.tables.settings import Questions, settings_of

from .. import ragged
from ..artifacts.export import GRAPH, TOKENIZER, Description
from ..artifacts.folder import POLICY_FILE, TRAINED_ON_FILE, Artifacts, write_files
from ..artifacts.frequencies import FREQUENCIES_FILE
from ..artifacts.policy import Measurement, Policy
from ..artifacts.questions import QuestionSet
from ..backbones import UnsupportedBackbone
from ..collator import JevCollator
from ..encoding.identity import question_key
from ..encoding.prompts import render
from ..encoding.stats import TokenStats
from ..options import Hub, ModelArguments, ModelOptions
from ..packing import as_one_pack
from ..predictor import Model, Predictor, split_names
from ..processor import JevProcessor
from ..scorers.base import needs_layout
from ..scorers.onnx import OnnxScorer, open_export
from ..scorers.packed import answering
from .gguf import Converted, write_decider
from .graph import Graph, OpenGraph, awkward_texts, blank_ids, cut_of, save_processor, standalone_tokenizer

TOLERANCE = 1e-4
_OPSET = 20
_MADE_UP = 16
_OF_DATA = 1000
_BATCH = 8
_ONE_FILE = 1_900_000_000
_PROBES: JsonObject = {
    "topic": {"type": "choice", "instructions": "It is about", "criteria": {"post": "a late parcel", "money": None}},
    "angry": {"type": "noul", "instructions": "The writer is angry."},
}


@dataclass(repr=False)
class Exported(Result):
    """`error` is the largest gap to `Predictor`'s probabilities before any quantising, over `answers` answers.

    `has_guarantee` says whether the export has thresholds that were measured on it. `columns` is 0 for one that
    has no questions built in.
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


class _Job(NamedTuple):
    """What `export` was asked for. The files go to `folder`, which then becomes `output`."""

    output: str
    folder: Path
    questions: PathLike | Questions | None
    int8: bool
    data: list[Record]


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


def _reading_tables(predictor: Predictor, questions: PathLike | Questions | None) -> Predictor:
    """Return the same model, which finds a table's state in the columns that the questions name."""
    defaults = predictor.question_set.defaults
    if questions is None or not (given := settings_of(questions)).state:
        return predictor
    asked = {question.name: bare_question(question) for question in _template(defaults, questions).questions}
    table = replace(defaults.table, state=given.state) if defaults.table else replace(given, questions=asked)
    predictor = predictor.copy()
    predictor.question_set = replace(predictor.question_set, defaults=replace(defaults, table=table))
    return predictor


def _fitted(predictor: Predictor, template: Record, graph: type[Graph]) -> Predictor:
    """Return the same model with all questions in one sequence, and with room for them behind the longest state."""
    processor = copy.copy(predictor.processor)
    longest = graph.longest_state(predictor.model, processor)
    settings = processor.settings = replace(processor.settings, max_len=1 << 30, max_state=longest, on_overflow="raise")
    parts = processor.assemble(to_table([template]))
    if losses := TokenStats.of(parts.table(processor.features)).losses():
        warn(losses)
    if settings.max_positions and processor.layout.reads_markers:
        room = settings.max_positions - int(parts.positions.max() - parts.state_sizes[0]) - parts.opening
        if room < settings.max_state:
            note(f"States are cut at {room:,} tokens, which is what the questions leave of the backbone's positions.")
            processor.settings = replace(settings, max_state=room)
    return _on_cpu(predictor, processor)


def _on_cpu(predictor: Predictor, processor: JevProcessor) -> Predictor:
    """Return the same model in fp32 on the CPU, with this processor."""
    model = predictor.model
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


def _records_of(data: Data, defaults: DefaultQuestions, hub: Hub) -> list[Record]:
    reader = Reader(data, None, Purpose(defaults, "ignored"), token=hub.token)
    return [entry.record for entry in itertools.islice(reader.entries(reader.choose("validation")), _OF_DATA)]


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


def _write_graph(graph: Graph | OpenGraph, path: Path) -> None:
    config = graph.backbone.config
    inputs, axes, outputs = graph.signature
    implementation = config._attn_implementation
    graph.backbone.set_attn_implementation("eager")
    try:
        with _quietly():
            program: Any = torch.onnx.export(
                graph.eval(),
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=(axes,) * len(inputs),
                dynamo=True,
                opset_version=_OPSET,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0][:200]
        raise UnsupportedBackbone(f"{config.model_type} cannot be exported to ONNX: {cause}") from None
    finally:
        graph.backbone.set_attn_implementation(implementation)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold stack traces, with this machine's paths
    program.model.graph.metadata_props.clear()
    program.save(path, external_data=4 * sum(parameter.numel() for parameter in graph.parameters()) > _ONE_FILE)


def _save_artifacts(predictor: Predictor, asked: JsonObject, folder: Path, is_open: bool = False) -> None:
    """Write the export's own questions. An open one also keeps its policy, and which wordings it has learnt."""
    known = predictor.question_set
    defaults = known.defaults
    if asked != {name: bare_question(question) for name, question in known.by_name().items()}:
        defaults = DefaultQuestions(asked, defaults.table and replace(defaults.table, questions=asked))
    documents = {name: text for name, text in predictor.documents.items() if name == FREQUENCIES_FILE}
    artifacts = Artifacts(questions=QuestionSet(defaults), trained_on=None, documents=documents)
    if is_open:
        artifacts = replace(predictor.artifacts, questions=replace(known, defaults=defaults), documents=documents)
    write_files(folder, {**artifacts.files(), TRAINED_ON_FILE: None})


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
    _save_artifacts(predictor, about.questions, folder)
    return about, table


def _store(folder: Path, policy: Policy, about: Description) -> None:
    from ..scorers.onnx_policy import with_decisions

    (folder / GRAPH).write_bytes(with_decisions(folder / GRAPH, policy, about))
    (folder / POLICY_FILE).write_text(policy.to_json(), encoding="utf-8")


def _gap(name: str, given: np.ndarray, wanted: np.ndarray, what: str = "probabilities") -> float:
    if not (error := float(np.abs(given - wanted).max())) <= TOLERANCE:
        raise UnsupportedBackbone(f"{name} does not export exactly: its {what} are off by {error:.1e}")
    return error


def _check(predictor: Predictor, template: Record, texts: list[str], folder: Path) -> tuple[np.ndarray, float]:
    """Run the files, and refuse them if they differ. It returns `Predictor`'s probabilities and the largest gap."""
    logits = predictor.logits(to_table([template._replace(state=dumps(text)) for text in texts]))
    policy = predictor.policy
    shares = [of_question or [] for of_question in predictor.probabilities(logits)]
    outputs = ["probabilities", "needs_review", "familiarity"]
    probabilities, reviewed, familiarity = OnnxScorer(folder).run(texts, outputs)[0]
    wanted = np.concatenate(shares).reshape(len(texts), -1)
    name = predictor.model.backbone.config.model_type
    error = _gap(name, probabilities, wanted)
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


def _changed(before: np.ndarray, after: np.ndarray, counts: np.ndarray) -> int:
    return int((ragged.argmaxima(before.ravel(), counts) != ragged.argmaxima(after.ravel(), counts)).sum())


def _write_built_in(predictor: Predictor, graph_class: type[Graph], job: _Job) -> Exported:
    """Write a graph that has the questions and the policy built in."""
    from .quantise import quantise

    if predictor.policy.offsets:
        raise UnsupportedBackbone(f"a model that was trained with {setting('class_weight')} cannot be exported yet")
    folder = job.folder
    template = _template(predictor.question_set.defaults, job.questions)
    predictor = _fitted(predictor, template, graph_class)
    processor = predictor.processor
    about, id_table = _describe(predictor, template, folder)
    texts = _made_up_texts(template, _MADE_UP * (4 if job.int8 and not job.data else 1), processor.settings.max_state)
    texts = [*(render(loads(record.state)) for record in job.data), *texts[-2:]] if job.data else texts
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
    counts = np.tile([len(question.options) for question in template.questions], len(texts))
    exported = Exported(job.output, wanted.shape[1], len(counts), error)
    if job.int8:
        quantise(folder / GRAPH)
        _store(folder, policy := replace(policy, measurements={}), about)
        exported.changed = _changed(wanted, OnnxScorer(folder).run(texts, ["probabilities"])[0][0], counts)
    measured = (policy.measured(question_key(question), question.type) for question in template.questions)
    exported.has_guarantee = _has_threshold(measured)
    return exported


def _has_threshold(measured: Iterable[dict[str, Measurement]]) -> bool:
    return any(measurement.threshold is not None for by_cut in measured for measurement in by_cut.values())


def _answers(predictor: Predictor, records: list[Record]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the probabilities end to end, how many each question has, and the states' vectors if there are any."""
    parts = list(predictor.stream_logits(in_parts([to_table(records)])))
    shares = [answer for logits in parts for answer in predictor.probabilities(logits) if answer]
    vectors = [np.zeros(1) if logits.vectors is None else logits.vectors for logits in parts]
    return np.concatenate(shares), np.array(list(map(len, shares))), np.concatenate(vectors)


def _write_open(predictor: Predictor, graph_class: type[OpenGraph], job: _Job) -> Exported:
    """Write a graph that answers any question. The policy stays in its file, where `Predictor` reads it."""
    from .quantise import quantise

    folder = job.folder
    processor = predictor.processor
    own = predictor.question_set.by_name().values()
    asked = _template(predictor.question_set.defaults, job.questions).questions if job.questions else own
    _save_artifacts(predictor, {question.name: bare_question(question) for question in asked}, folder, is_open=True)
    save_processor(processor, folder)
    predictor = _on_cpu(predictor, processor)
    template = next(parse_objects([{"state": "a", "questions": _PROBES}]))[0]
    texts = [*_made_up_texts(template, _MADE_UP // 4, processor.settings.max_state), *awkward_texts(processor), ""]
    records = [*job.data, *(template._replace(state=dumps(text)) for text in texts)]
    with warnings.catch_warnings(), answering(predictor.model):
        warnings.simplefilter("ignore", JevWarning)
        _write_graph(graph_class(predictor.model, processor), folder / GRAPH)
        wanted, counts, vectors = _answers(predictor, records)
        given, _, given_vectors = _answers(Predictor(open_export(folder)), records)
        name = predictor.model.backbone.config.model_type
        _gap(name, given_vectors, vectors, "states' vectors")
        exported = Exported(job.output, 0, len(counts), _gap(name, given, wanted))
        policy = predictor.policy
        if job.int8:
            quantise(folder / GRAPH, spares_narrowing=True)
            write_files(folder, {POLICY_FILE: (policy := replace(policy, measurements={})).to_json()})
            exported.changed = _changed(wanted, _answers(Predictor(open_export(folder)), records)[0], counts)
    exported.has_guarantee = _has_threshold(policy.measurements.values())
    return exported


@checks_keywords
def export(
    model: Model,
    output: PathLike,
    *,
    questions: PathLike | Questions | None = None,
    int8: bool = False,
    data: Data | None = None,
    gguf: PathLike | None = None,
    **options: Unpack[ModelOptions],
) -> Exported | Converted:
    """Write a model with its questions and its policy as files that run on onnxruntime, or write it for llama.cpp.

    No ONNX is written unless the result is within 1e-4 of `Predictor` and decides as it does. It needs the extra
    `jev-dataset[onnx]`, or `jev-dataset[gguf]`.

    Args:
        output: A new or empty folder, or with `gguf` a file.
        questions: The questions to build in, as for `load`. By default they are the model's own. An entailment model's
            export answers any other too.
        int8: Quantise the weights, and count the answers that change. The result must be calibrated anew.
        data: Check on its first 1,000 states too. By default only texts made from the questions' words are used.
        gguf: What llama.cpp's converter made of a letters model. It is copied, with our prompt and temperatures.
        options: For loading the model.

    >>> processors.export(model, "onnx").columns
    9
    """
    if not isinstance(split_names(model), str | os.PathLike | Predictor):
        raise ValueError("several models as one cannot be exported; export each, and give the list of their exports")
    model_args = ModelArguments.of(options)
    if isinstance(model, str | os.PathLike) and not options.get("option_layout") and needs_layout(model, model_args):
        raise ValueError(f"{model} is a plain language model; train it first, in a layout that can be exported")
    if gguf is not None:
        if questions is not None or int8 or data is not None:
            unused = ", ".join(map(setting, ("questions", "int8", "data")))
            raise ValueError(f"{unused} are for ONNX; a GGUF file takes any question, and llama.cpp quantises it")
        return write_decider(model, output, gguf, model_args)
    if os.fspath(output).lower().endswith(".gguf"):
        raise ValueError(
            f"convert the model with llama.cpp's convert_hf_to_gguf.py, and give that as {setting('gguf')}"
        )
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if not find_spec(name)]:
        raise OSError(f"exporting needs {', '.join(missing)}: pip install 'jev-dataset[onnx]'")
    with staged_folder(output) as folder:
        predictor = _reading_tables(Predictor.open(model, model_args), questions)
        graph_class = predictor.processor.method.graph_class()
        if graph_class is None:
            raise UnsupportedBackbone(f"the {predictor.processor.option_layout} layout cannot be exported to ONNX")
        records = [] if data is None else _records_of(data, predictor.question_set.defaults, Hub.of(options))
        job = _Job(os.fspath(output), folder, questions, int8, records)
        if issubclass(graph_class, OpenGraph):
            return _write_open(predictor, graph_class, job)
        return _write_built_in(predictor, graph_class, job)
