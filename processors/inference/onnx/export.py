"""`export`: writes a model and its questions as ONNX, after checking the result against `Predictor`."""

import contextlib
import copy
import io
import itertools
import json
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
from tokenizers import Tokenizer

from jev_dataset.display.results import Block, Result, paragraph
from jev_dataset.display.terminal import note
from jev_dataset.errors import JevWarning, setting, warn
from jev_dataset.io.outputs import PathLike, staged_folder
from jev_dataset.io.reading import parse_objects
from jev_dataset.reader import Data, Reader
from jev_dataset.records.record import Record
from jev_dataset.records.schema import to_table
from jev_dataset.records.values import dumps, loads
from jev_dataset.tables.asking import DefaultQuestions, jev_questions
from jev_dataset.tables.convert import questions_alone
from jev_dataset.tables.settings import Questions, settings_of

from ... import ragged
from ...backbones.config import UnsupportedBackbone
from ...batching.collator import JevCollator
from ...batching.packing import as_one_pack
from ...encoding.stats import TokenStats
from ...layouts.rendering import render
from ..modes import answering
from ..opening import Model, open_model
from ..predictor import Predictor
from .graph import GRAPHS, Graph
from .tokens import awkward_texts, cut_of, standalone_tokenizer

TOLERANCE = 1e-4
_MADE_UP, _OF_DATA, _BATCH, _ONE_FILE = 16, 1000, 8, 1_900_000_000
_README = """# A decision model as ONNX

It needs only `pip install onnxruntime tokenizers`. Run this in the model's folder:

```python
import json
import numpy as np, onnxruntime, tokenizers

tokenizer = tokenizers.Tokenizer.from_file("tokenizer.json")
session = onnxruntime.InferenceSession("model.onnx")
labels = json.load(open("labels.json", encoding="utf-8"))
batch = tokenizer.encode_batch(["Your text", "Another text"])
inputs = {"input_ids": [each.ids for each in batch], "attention_mask": [each.attention_mask for each in batch]}
(probabilities,) = session.run(["probabilities"], {name: np.array(rows, np.int64) for name, rows in inputs.items()})
print([(question, option, float(share)) for (question, option), share in zip(labels, probabilities[0])])
```

`probabilities` has a row for each text, and a column for each `[question, option]` pair in `labels.json`. Each
question's columns sum to 1. A yes/no question has the options `false` and `true`, and a score's options are the
indices of its levels. The temperature is built in. The tokenizer pads by itself, and long texts are cut as in training.
Write a state of several fields as one `name: value` line for each.
"""


@dataclass(repr=False)
class Exported(Result):
    """`error` is the largest gap to `Predictor`'s probabilities before any quantising, over `answers` answers."""

    output: str
    columns: int
    answers: int
    error: float
    changed: int | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _blocks(self) -> Iterator[Block]:
        text = f"Wrote {self.output}. On {self.answers:,} answers it is within {self.error:.1e} of Predictor."
        if self.changed is not None:
            text += f" Quantising to int8 then changed {self.changed:,} of those answers."
        yield paragraph(text)


def _template(defaults: DefaultQuestions, questions: PathLike | Questions | None) -> Record:
    """A record with the questions to build in."""
    asked = defaults.questions
    if questions is not None and (given := settings_of(questions)).state:
        asked = questions_alone(defaults.completed(given).questions)
    elif questions is not None:
        asked = jev_questions(given.questions)
    if not asked:
        raise ValueError(f"this model has no fixed questions of its own; give some with {setting('questions')}")
    return next(parse_objects([{"state": "a", "questions": asked}]))[0]


def _fitted(predictor: Predictor, template: Record) -> Predictor:
    """The same model with all questions in one sequence, and with room for them behind the longest state."""
    processor, model = copy.copy(predictor.processor), predictor.model
    settings = processor.settings = replace(processor.settings, max_len=1 << 30, on_overflow="raise")
    if settings.max_state > (whole := vars(processor.prompt).get("longest_whole", settings.max_state)):
        if model.head.weighs_passages:
            reason = "a tokenizer.json cannot split a text into passages; `serve` takes the model as it is"
            raise UnsupportedBackbone(f"the passages layout cannot be exported to ONNX, since {reason}")
        note(
            f"An export cannot split a state into passages, so it cuts one at {whole:,} tokens, and sends it to review."
        )
        settings = processor.settings = replace(settings, max_state=whole)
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
    fitted.question_set = predictor.question_set
    return fitted


def _made_up_texts(template: Record, count: int, longest: int) -> list[str]:
    """Texts of many lengths from the questions' own words. The last one passes the limit, if that is not costly."""
    texts = [text for each in template.questions for text in (each.instructions, *each.descriptions) if text]
    names = [name.replace("_", " ") for each in template.questions for name in each.options]
    words, rng = " ".join([*(render(loads(text)) for text in texts), *names]).split() or ["a"], random.Random(0)
    sizes = [*(1 + number % 24 * 2 for number in range(count - 1)), min(longest + 1, 600)]
    return [" ".join(itertools.islice(itertools.cycle(words), at := rng.randrange(len(words)), at + n)) for n in sizes]


def _texts_of(data: Data, defaults: DefaultQuestions) -> list[str]:
    reader = Reader(data)
    reader.defaults, reader.labels = defaults, "ignored"
    entries = reader.good()[reader.choose("validation")]
    return [render(loads(entry.record.state)) for entry in itertools.islice(entries, _OF_DATA)]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports on its own insides, by printing, logging and warning."""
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
    config, ids = graph.backbone.config, torch.ones(2, 5, dtype=torch.long)
    implementation, config._attn_implementation = config._attn_implementation, "eager"
    try:
        with _quietly():
            program: Any = torch.onnx.export(
                graph.eval(),
                (ids, ids.clone()),
                input_names=["input_ids", "attention_mask"],
                output_names=["probabilities"],
                dynamic_shapes=[{0: "batch", 1: "tokens"}] * 2,
                dynamo=True,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0][:200]
        raise UnsupportedBackbone(f"{config.model_type} cannot be exported to ONNX: {cause}") from None
    finally:
        config._attn_implementation = implementation
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold stack traces, with this machine's paths
    program.model.graph.metadata_props.clear()
    program.save(path, external_data=4 * sum(each.numel() for each in graph.parameters()) > _ONE_FILE)


def _run(folder: Path, texts: list[str]) -> np.ndarray:
    """As a user would, from the files."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
    tokenizer, found = Tokenizer.from_file(str(folder / "tokenizer.json")), []
    for start in range(0, len(texts), _BATCH):
        batch = tokenizer.encode_batch(texts[start : start + _BATCH])
        inputs = {"input_ids": [each.ids for each in batch], "attention_mask": [each.attention_mask for each in batch]}
        found.append(session.run(None, {name: np.array(rows, np.int64) for name, rows in inputs.items()})[0])
    return np.concatenate(found)


def _wanted(predictor: Predictor, template: Record, texts: list[str]) -> np.ndarray:
    found = predictor.logits(to_table([template._replace(state=dumps(text)) for text in texts]))
    return np.concatenate([shares or [] for shares in predictor.probabilities(found)]).reshape(len(texts), -1)


def export(
    model: Model,
    output: PathLike,
    *,
    questions: PathLike | Questions | None = None,
    int8: bool = False,
    data: Data | None = None,
    **options: Any,
) -> Exported:
    """Write `model.onnx`, `tokenizer.json`, `labels.json` and a README, which run on onnxruntime and tokenizers alone.

    Nothing is written unless the result is within 1e-4 of `Predictor`. It needs the extra `jev-dataset[onnx]`.

    Args:
        output: A new or empty folder.
        questions: The questions to build in, as for `load`. By default they are the model's own.
        int8: Quantise the weights, and count the answers that change.
        data: Check on its first 1,000 states too. By default only texts made from the questions' words are used.
        options: For loading the model.

    >>> processors.export(model, "onnx").columns
    9
    """
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if not find_spec(name)]:
        raise OSError(f"exporting needs {', '.join(missing)}: pip install 'jev-dataset[onnx]'")
    with staged_folder(output) as folder:
        predictor = open_model(model, **options)
        net, defaults = predictor.model, predictor.question_set.defaults
        if net.config.readout not in GRAPHS:
            raise UnsupportedBackbone(f"the {predictor.processor.option_layout} layout cannot be exported to ONNX")
        template = _template(defaults, questions)
        predictor = _fitted(predictor, template)
        processor, counts = predictor.processor, np.array([len(each.options) for each in template.questions])
        tokenizer, id_table = standalone_tokenizer(processor)
        tokenizer.save(str(folder / "tokenizer.json"))
        texts = _made_up_texts(template, _MADE_UP * (4 if int8 and data is None else 1), processor.settings.max_state)
        texts = texts if data is None else [*_texts_of(data, defaults), *texts[-2:]]
        texts += awkward_texts(processor)
        wanted = _wanted(predictor, template, texts)
        with warnings.catch_warnings(), answering(predictor.model):
            warnings.simplefilter("ignore", JevWarning)
            batch = JevCollator(processor)([as_one_pack(processor.encode_batch(to_table([template])))])
            graph = GRAPHS[net.config.readout](predictor.model, batch, cut_of(processor))
            graph.id_table = None if id_table is None else torch.from_numpy(id_table)
            _write_graph(graph, folder / "model.onnx")
        error = float(np.abs(_run(folder, texts) - wanted).max())
        if not error <= TOLERANCE:
            raise UnsupportedBackbone(
                f"{net.backbone.config.model_type} does not export exactly: its probabilities are off by {error:.1e}"
            )
        found = Exported(os.fspath(output), wanted.shape[1], len(texts) * len(counts), error)
        if int8:
            from .quantise import quantise

            quantise(folder / "model.onnx")
            before, after = (
                ragged.argmaxima(each.ravel(), np.tile(counts, len(texts))) for each in (wanted, _run(folder, texts))
            )
            found.changed = int((before != after).sum())
        labels = [[each.name, option] for each in template.questions for option in each.options]
        (folder / "labels.json").write_text(json.dumps(labels, ensure_ascii=False) + "\n", encoding="utf-8")
        (folder / "README.md").write_text(_README, encoding="utf-8")
    return found
