"""An option's logit is the log-probability of its letter, here and in llama.cpp. The readout has no weights.

So a model is saved as the plain language model, with a `decision.json`, and stock transformers can serve it.
"""

import json
import string
from typing import Any, cast

import numpy as np
import pyarrow as pa
from transformers import PreTrainedModel

from jev_dataset.errors import setting, show, warn
from jev_dataset.io.outputs import PathLike
from jev_dataset.records.questions import KINDS

from ... import ragged
from ...artifacts.policy import Policy
from ...attention.masks import on_device, on_host, spread
from ...attention.paths import Path
from ...backbones import DECISION_FILE, find_file, reading
from ...deploy.gguf import Decider
from ...modeling.configuration import PackedDecisionConfig
from ...modeling.readout import Batch, Scores
from ...options import Hub
from ...predictor import Predictor
from ...processor import JevProcessor
from ...scorers.base import Logits
from ...scorers.packed import PackedScorer
from ..likelihood.readout import LanguageReadout, token_log_probs
from .layout import LettersPrompt

_LEAST_MASS = 0.1
_READ = list(string.ascii_uppercase + string.ascii_lowercase)  # the labels that llama.cpp reads, for every type
_LEVELS = range(2, 11)  # of a score that it takes
# llama.cpp would read a control token in a request as that token, so such a request is refused.
# Its `tojson` rounds a float to six digits and writes 1.0 as 1, so `as_json` takes its place. It writes no exponent,
# a whole number past 63 bits turns negative there, and its `trim` leaves white space beyond ASCII.
_TEMPLATE = """
{%- macro as_json(value) -%}
    {%- if value is mapping -%}
        {{ "{" }}{%- for key, item in value.items() -%}
            {{ ("" if loop.first else ", ") ~ (key | tojson) ~ ": " ~ as_json(item) }}
        {%- endfor -%}{{ "}" }}
    {%- elif value is iterable and value is not string -%}
        [{%- for item in value -%}{{ ("" if loop.first else ", ") ~ as_json(item) }}{%- endfor -%}]
    {%- elif value is number and value < -9999999999999998.0 or value is float and value > 9999999999999998.0 -%}
        {{ raise_exception("a number is too large; give it as a text") }}
    {%- elif value is float and value != 0.0 and value > -0.0001 and value < 0.0001 -%}
        {{ raise_exception("a number is too small; round it, or give it as a text") }}
    {%- elif value is not float -%}{{ value | tojson }}
    {%- elif (value ~ "") | float == value -%}{{ value ~ "" }}
    {%- else -%}{{ raise_exception("a number has more than six decimals; round it, or give it as a text") }}
    {%- endif -%}
{%- endmacro -%}
{%- macro text(value) -%}
    {%- if value is string -%}{{ value }}{%- elif value is not none -%}{{ as_json(value) }}{%- endif -%}
{%- endmacro -%}
{%- if options | length > last_lines[type] | length -%}
    {{- raise_exception("this model takes " ~ last_lines[type] | length ~ " options for a " ~ type ~ " here") -}}
{%- endif -%}
{%- set content -%}
    {{- text(state) ~ "\\n\\n" -}}
    {%- if text(instructions) -%}{{ text(instructions) ~ "\\n" }}{%- endif -%}
    {%- for option in options -%}
        {%- set described = text(option.description) -%}
        {{- labels[loop.index0] ~ (": " if type == "noul" else ". ") -}}
        {%- if type == "choice" and described -%}{{ option.key ~ ": " }}{%- endif -%}
        {{- (described if described or type == "score" else option.key) ~ "\\n" -}}
    {%- endfor -%}
    {{- last_lines[type][options | length - 1] -}}
{%- endset -%}
{%- for token in control_tokens -%}
    {%- if token in content -%}{{ raise_exception("the request spells the control token " ~ token) }}{%- endif -%}
{%- endfor -%}
{%- for space in untrimmed -%}
    {%- if (content | trim).startswith(space) -%}{{ raise_exception("a rare space comes first") }}{%- endif -%}
{%- endfor -%}
{{- before ~ (content | trim if strips else content) ~ after -}}
"""


def _decision_field(name: PathLike, hub: Hub, field: str) -> dict[str, Any] | None:
    """Return a field of a model's `decision.json`, or None if it has no such file."""
    if not name or (path := find_file(name, DECISION_FILE, hub)) is None:
        return None
    with reading(path) as saved:
        return dict(saved.get(field) or {})


class LettersReadout(LanguageReadout):
    inputs = ("letter_ids",)
    saves_plain = True

    @classmethod
    def prepare(cls, backbone: PreTrainedModel, processor: JevProcessor, name: str, hub: Hub) -> dict[str, Any]:
        return {"labels": cast(LettersPrompt, processor.prompt).labels}

    @classmethod
    def plain_settings(cls, name: PathLike, hub: Hub) -> dict[str, Any] | None:
        labels = _decision_field(name, hub, "labels")
        return None if labels is None else {"labels": labels}

    @classmethod
    def temperatures(cls, name: PathLike, hub: Hub) -> dict[str, float]:
        return _decision_field(name, hub, "temperature") or {}

    def policy_files(self, config: PackedDecisionConfig, policy: Policy) -> dict[str, str]:
        saved = {"labels": getattr(config, "labels", {}), "temperature": policy.temperatures}
        return {DECISION_FILE: json.dumps(saved, indent=2) + "\n"}

    def forward(self, backbone: PreTrainedModel, path: Path, batch: Batch) -> Scores:
        decides = batch["decide_index"]
        numbers, questions, letters = on_host(batch["option_index"], decides, batch["letter_ids"])
        layers = batch.hidden_states(backbone, path)
        options = np.flatnonzero(numbers >= 0)
        sources = options - options % numbers.shape[1] + questions.ravel()[options]
        log_probs = token_log_probs(backbone, layers[-1], sources, letters.ravel()[options], batch.budget is None)
        return Scores(spread(log_probs, on_device(decides, options)[0], decides.shape), layers)


class LettersScorer(PackedScorer):
    """It warns once if an untrained model hardly answers by letter. Training says nothing of the other tokens."""

    _has_warned = False

    def score(self, table: pa.Table, first_record: int = 0, reverse: bool = False) -> Logits:
        logits = super().score(table, first_record, reverse)
        masses = ragged.sums(np.exp(logits.values), logits.columns.option_counts)[logits.answered]
        if not self._has_warned and len(masses) and masses.mean() < _LEAST_MASS and self.artifacts.is_untrained:
            self._has_warned = True
            warn(
                f"Only {masses.mean():.1%} of the model's probability falls on the letters, so its answers may mean "
                f"little. It may want to think or to write words first; try {setting('option_layout', 'likelihood')}."
            )
        return logits


class LettersDecider(Decider):
    kind = "openjev"

    def __init__(self, predictor: Predictor) -> None:
        super().__init__(predictor)
        processor = predictor.processor
        prompt = cast(LettersPrompt, processor.prompt)
        own = predictor.question_set.by_name().values()
        last_lines: dict[str, list[str]] = {kind: [] for kind in KINDS}
        for kind in KINDS:
            labels = prompt.labels_of(kind)[: 2 if kind == "noul" else None]
            if labels == _READ[: len(labels)]:
                last_lines[kind] = [
                    prompt.last_line(kind, max(count, 2 * (kind == "noul"))) for count in range(1, len(labels) + 1)
                ]
            elif not own or any(question.type == kind for question in own):
                cause = f"it answers a {kind} with {show(labels)}, and llama.cpp reads A, B and so on"
                raise self.refusal(f"{cause}; a model that is newly trained from its backbone has those")
        for question in own:
            if question.type == "score" and len(question.options) not in _LEVELS:
                raise self.refusal(f"its score {show(question.name)} does not have 2 to 10 levels")
        if prompt.joins_only_spaces:
            raise self.refusal("an earlier release trained it on other tokens than those of its whole prompt")
        before, after, strips = prompt.wrapping(processor.tokenizer)
        values = {"before": before, "after": after, "strips": strips, "labels": _READ, "last_lines": last_lines}
        values["untrimmed"] = [sign for sign in map(chr, range(0x80, 0x3001)) if strips and sign.isspace()]
        values["control_tokens"] = processor.tokenizer.convert_ids_to_tokens(processor.plain.control_ids)
        settings = (f"{{%- set {name} = {json.dumps(value, ensure_ascii=False)} -%}}" for name, value in values.items())
        self.template = "\n".join(settings) + _TEMPLATE
