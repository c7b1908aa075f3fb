"""The letters prompt as a template for llama.cpp, which reads the same letters' logits behind it."""

import json
import string
from typing import cast

from jev_dataset.errors import show
from jev_dataset.records.questions import KINDS

from ...exporting.gguf import Decider
from ...predictor import Predictor
from .layout import LettersPrompt

_READ = list(string.ascii_uppercase + string.ascii_lowercase)  # the labels that llama.cpp reads, for every type
_LEVELS = range(2, 11)  # of a score that it takes
# It would read a control token in a request as that token, so such a request is refused.
# Its `tojson` rounds a float to six digits and writes 1.0 as 1, so `as_json` takes its place.
_TEMPLATE = """
{%- macro as_json(value) -%}
    {%- if value is mapping -%}
        {{ "{" }}{%- for key, item in value.items() -%}
            {{ ("" if loop.first else ", ") ~ (key | tojson) ~ ": " ~ as_json(item) }}
        {%- endfor -%}{{ "}" }}
    {%- elif value is iterable and value is not string -%}
        [{%- for item in value -%}{{ ("" if loop.first else ", ") ~ as_json(item) }}{%- endfor -%}]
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
{{- before ~ (content | trim if strips else content) ~ after -}}
"""


class LettersDecider(Decider):
    kind = "openjev"

    def __init__(self, predictor: Predictor) -> None:
        super().__init__(predictor)
        processor = predictor.processor
        prompt = cast(LettersPrompt, processor.prompt)
        own = predictor.question_set.by_name().values()
        last_lines: dict[str, list[str]] = {kind: [] for kind in KINDS}
        for kind in KINDS:
            labels = prompt.labels_of(kind)[: 2 if kind == "noul" else processor.layout.most_options]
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
        values["control_tokens"] = processor.tokenizer.convert_ids_to_tokens(processor.plain.control_ids)
        settings = (f"{{%- set {name} = {json.dumps(value, ensure_ascii=False)} -%}}" for name, value in values.items())
        self.template = "\n".join(settings) + _TEMPLATE
