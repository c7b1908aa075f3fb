"""A policy as the last nodes of an exported graph, from `logits` and `state_vector` to what a user reads.

They are written apart from the network, so that calibrating an export can replace them.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

from jev_dataset.records.questions import KINDS, Question

from .. import ragged
from ..artifacts.export import MOST_TOKENS, Description
from ..artifacts.policy import Policy
from ..encoding.identity import question_key

_PREFIX = "decision/"
_OUTPUTS = ("probabilities", "needs_review", "familiarity")
# A threshold, a longest state and a least score each have one row for whole states and one for cut ones.
_DECISIONS = """
    tempered = Div (logits, temperatures)
    gridded = Gather <axis = 1> (tempered, grid)
    padded = Add (gridded, absent)
    shares = Softmax <axis = 2> (padded)
    flat = Flatten (shares)
    probabilities = Gather <axis = 1> (flat, columns)
    confidence = ReduceMax <keepdims = 0> (shares, axis_2)

    framed = ReduceSum <keepdims = 0> (attention_mask, axis_1)
    is_cut = Greater (framed, limit)
    stratum = Cast <to = 7> (is_cut)
    own_threshold = Gather (thresholds, stratum)
    own_longest = Gather (longest, stratum)
    own_least = Gather (least_scores, stratum)
    size = Unsqueeze (framed, axis_1)
    visible = Gather (is_visible, input_ids)
    counted = Cast <to = 7> (visible)
    masked = Mul (counted, attention_mask)
    content = ReduceSum (masked, axis_1)

    cosines = MatMul (state_vector, centroids)
    score = ReduceMax (cosines, axis_1)
    above = Sub (score, quantiles)
    steps = Div (above, gaps)
    passed = Clip (steps, zero, one)
    familiarity = ReduceMean <keepdims = 0> (passed, axis_1)

    is_unsure = Less (confidence, own_threshold)
    is_long = Greater (size, own_longest)
    is_unfamiliar = Less (score, own_least)
    is_empty = LessOrEqual (content, blank_content)
    is_unlike = Or (is_long, is_unfamiliar)
    is_uncovered = Or (is_unlike, is_empty)
    needs_review = Or (is_unsure, is_uncovered)
"""


def _limits(policy: Policy, questions: Sequence[Question], about: Description) -> dict[str, np.ndarray]:
    thresholds = np.full((2, len(questions)), np.inf)
    least = np.full((2, len(questions)), -np.inf)
    longest = np.full((2, len(questions)), MOST_TOKENS - 1)
    for column, question in enumerate(questions if policy.error_rate is not None else ()):
        measured = policy.measured(question_key(question), question.type)
        for row, measurement in enumerate(map(measured.get, ("", about.cut))):
            if measurement and measurement.threshold is not None:
                thresholds[row, column] = measurement.threshold
                least[row, column] = -np.inf if measurement.least_score is None else measurement.least_score
                longest[row, column] = min(MOST_TOKENS - 1, (measurement.longest or MOST_TOKENS) + about.frame)
    return {"thresholds": thresholds, "least_scores": least, "longest": longest}


def _constants(policy: Policy, about: Description, width: int) -> dict[str, np.ndarray]:
    """Return the constants of the decisions' graph. With no centroids, the familiarity is NaN."""
    questions = about.parsed()
    counts, kinds = (np.array(values) for values in zip(*((len(q.options), KINDS.index(q.type)) for q in questions)))
    real = np.arange(counts.max()) < counts[:, None]
    known = policy.familiarity
    quantiles = known.quantiles if known else np.full(2, np.nan)
    return {
        "temperatures": np.repeat(policy.temperature_of(kinds, list(map(question_key, questions))), counts),
        "grid": ragged.offsets_of(counts)[:-1, None] + real.cumsum(1) - 1,
        "absent": np.where(real, 0, -np.inf),
        "columns": np.flatnonzero(real),
        "limit": np.array(about.limit),
        "is_visible": ~np.isin(np.arange(about.vocabulary), about.blank_ids),
        "blank_content": np.array(about.blank_content),
        "centroids": known.centroids.T if known else np.zeros((width, 1)),
        "quantiles": quantiles[:-1],
        "gaps": np.diff(quantiles),
        **_limits(policy, questions, about),
        "axis_1": np.array([1]),
        "axis_2": np.array([2]),
        "zero": np.array(0.0),
        "one": np.array(1.0),
    }


def with_decisions(path: Path, policy: Policy, about: Description) -> bytes:
    """Return the model at `path`, with this policy in place of any that it has. `probabilities` is its first output."""
    graph = (model := onnx.load(path, load_external_data=False)).graph
    for items in (graph.node, graph.initializer, graph.output):
        for at in reversed(
            [at for at, item in enumerate(items) if item.name.startswith(_PREFIX) or item.name in _OUTPUTS]
        ):
            del items[at]
    width = graph.output[1].type.tensor_type.shape.dim[1].dim_value
    count = len(about.questions)
    constants = _constants(policy, about, width)
    outputs = f"float[batch, {len(constants['columns'])}] probabilities, bool[batch, {count}] needs_review"
    added = parser.parse_graph(f"decisions () => ({outputs}, float[batch] familiarity) {{ {_DECISIONS} }}")
    public = {*_OUTPUTS, *(value.name for value in (*graph.input, *graph.output))}
    for node in added.node:
        node.name = _PREFIX + node.output[0]
        for names in (node.input, node.output):
            names[:] = [name if name in public else _PREFIX + name for name in names]
    graph.node.extend(added.node)
    for name, values in constants.items():
        values = values.astype({"f": np.float32, "i": np.int64}.get(values.dtype.kind, bool))
        graph.initializer.append(numpy_helper.from_array(values, _PREFIX + name))
    for output in reversed(added.output):
        graph.output.insert(0, output)
    return model.SerializeToString()
