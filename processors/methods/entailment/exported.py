"""Scores any question with an entailment model's export. The tokens come from the processor's own parts."""

from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa

from ... import ragged
from ...artifacts.export import OpenDescription, TokenizerFile
from ...encoding.assembly import sequence_features
from ...encoding.keeping import records_of
from ...encoding.renames import as_trained
from ...layouts.markers import Markers
from ...layouts.prompts import prompt_of
from ...layouts.spans import find_spans
from ...scorers.base import Logits, unscored
from ...scorers.onnx import ExportScorer
from ...tokenization.plain import PlainText
from . import METHOD
from .assembly import EntailmentAssembly
from .layout import Pairs, Role
from .rows import find_pairs, hypothesis_ends, pair_places, tree_rows

PAIR_INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
_OF_TREE = ["input_ids", "token_type_ids", "pair_roles", "position_ids", "part_start", "last_viewer"]
Arrays = dict[str, np.ndarray]  # what the layout has arranged, as one row


class EntailmentExport(ExportScorer):
    def __init__(self, folder: Path, budget: int | None = None) -> None:
        super().__init__(folder, budget)
        self.about = about = OpenDescription.read(folder)
        tokenizer: Any = TokenizerFile(self.tokenizer, about)
        self.layout = METHOD.layout_class(about.settings.option_layout)(tokenizer, prompt_of(about.prompt))
        self.bias_shares = self.layout.bias_shares
        self._markers = Markers(*about.markers)
        self._plain = PlainText(tokenizer, self._markers)
        self._features = sequence_features(max(self._markers) + 1)

    def _pairs(self, arrays: Arrays, ends: np.ndarray) -> np.ndarray:
        """Return each hypothesis's score."""
        starts, sizes = find_pairs(arrays["pair_roles"], arrays["position_ids"], arrays["decide_index"], ends)
        scores = np.zeros(len(ends))
        for members in self._batches(sizes.sum(1)):
            places, is_real = pair_places(starts[members], sizes[members])
            ids = np.where(is_real, arrays["input_ids"][0, places], self.layout.frame.filler)
            inputs = (ids, is_real, arrays["token_type_ids"][0, places] * is_real)
            (scores[members],) = self._run(["scores"], dict(zip(PAIR_INPUTS, inputs)))
        return scores

    def _tree(self, arrays: Arrays, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each hypothesis's score, and each state's vector. `records` has the record of each token."""
        roles = arrays["pair_roles"][0]
        scores = np.zeros(len(roles))
        sums = np.zeros((records[-1] + 1, self.session.get_outputs()[1].shape[1]), np.float32)
        rows, places = tree_rows([arrays[name] for name in _OF_TREE])
        for row, padded in zip(rows.swapaxes(0, 1), places):
            read = padded[padded >= 0]
            scores[read], hidden = self._run(["scores", "hidden"], {"row": row[:, : len(read)]})
            in_state = roles[read] == Role.STATE
            np.add.at(sums, records[read[in_state]], hidden[in_state])
        return scores[roles == Role.BRANCH], sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def score(self, table: pa.Table, first_record: int = 0, reverse: bool = False) -> Logits:
        """Score a table of records. No option sees another, so their order cannot matter."""
        columns = as_trained(table, self.about.renames)
        layout = self.layout
        assembly = EntailmentAssembly(
            columns, layout.prompt, self._plain, self._markers, None, layout, self.about.settings
        )
        sequences = assembly.table(self._features, first_record)
        result = unscored(assembly, sequences)
        ids = ragged.values_of(sequences["input_ids"]).astype(np.int64)
        flat, spans = layout.arrange(ids, find_spans(ids, self._markers, False), columns.kinds[result.answered])
        arrays = {name: values[None] for name, values in flat.items()}
        ends = hypothesis_ends(arrays["pair_roles"], arrays["last_viewer"])
        if cast(Pairs, layout).has_branches and len(ends):
            sizes = np.diff(spans.records, append=len(flat["input_ids"]))
            scores, vectors = self._tree(arrays, np.repeat(records_of(sequences), sizes))
        else:
            scores, vectors = self._pairs(arrays, ends), None
        options = np.searchsorted(spans.option_ends, ends)
        totals, counts = (np.bincount(options, weights, len(spans.option_ends)) for weights in (scores, None))
        result.values[result.scored] = totals / counts.clip(1)
        return result._replace(vectors=vectors)
