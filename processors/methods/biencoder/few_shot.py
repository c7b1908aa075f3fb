"""What helps a bi-encoder that has few labels, and only choices. Each part was chosen on validation data."""

from collections import Counter
from collections.abc import Sequence

import datasets
import numpy as np
import torch
from transformers import PreTrainedModel, TrainerCallback

from ...layouts.spans import find_spans
from ...processor import JevProcessor

# Fine-tuning starts from a frozen fit that is made less sure, or there would be little loss left to learn from.
SOFTENING = 0.5
FEW_SEQUENCES = 4000
DROP_TOKENS = 0.2  # it would harm nouls, whose answer often hangs on one word


def _as_state(option: Sequence[int], processor: JevProcessor) -> Sequence[int]:
    """Return an option's ids, with the prompt of a state in place of its own."""
    prompt = processor.prompt
    if (prefix := getattr(prompt, "option_prefix", "")) == prompt.state_prefix:
        return option
    text = processor.tokenizer.decode(option[processor.plain([prefix.rstrip()])[1][0] :])
    return processor.plain([prompt.state(text.strip())])[0].tolist()


def with_options_as_states(sequences: datasets.Dataset, processor: JevProcessor) -> datasets.Dataset:
    """Add one more example of each option that repeats: its own text. None is added if they would outweigh the data."""
    markers = processor.markers
    asked = Counter[tuple[int, ...]]()
    for ids in sequences.with_format("arrow")["input_ids"][:].to_numpy(zero_copy_only=False):
        spans = find_spans(ids, markers, False)
        asked.update(tuple(ids[start : end + 1].tolist()) for start, end in zip(spans.questions, spans.decides))
    questions = [question for question, count in asked.items() if count > 1]
    if not 0 < 2 * sum(question.count(markers.option) for question in questions) <= len(sequences):
        return sequences
    template = sequences[0]
    rows = []
    for question in questions:
        spans = find_spans(np.array([markers.state, *question]), markers, False)
        for gold, start, end in zip(np.eye(len(spans.options)), spans.options, spans.option_ends):
            state = _as_state(question[start : end - 1], processor)[: processor.settings.max_state]
            row = {
                "input_ids": [markers.state, *state, *question],
                "gold": gold.tolist(),
                "teacher": (gold * 0).tolist(),
            }
            rows.append({**template, **row, "question_types": template["question_types"][:1], "question_ids": [0]})
            rows[-1]["state_digests"] = [0]  # no record has this state
            rows[-1]["asked"] = [None]
            rows[-1]["weights"] = [1.0]
            if "class_weights" in template:
                rows[-1]["class_weights"] = [1.0] * len(gold)
            if "teacher_mix" in template:
                rows[-1]["teacher_mix"] = [1.0]
    return datasets.concatenate_datasets([sequences, datasets.Dataset.from_list(rows, sequences.features)])


class Sharpening(TrainerCallback):
    """Few steps do not win back the confidence that was taken from the frozen fit, so it is given back at the end."""

    @torch.no_grad()
    def on_train_end(self, *_: object, model: PreTrainedModel = None, **__: object) -> None:
        for name, parameter in model.named_parameters():
            if name.endswith("table") and "backbone." not in name:
                parameter /= SOFTENING
