"""Brings what earlier releases stored up to today's formats. A file's content is changed in place."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from jev_dataset.errors import warn

from . import ragged

Stored = dict[str, Any]


def _upgrade_wording(saved: Stored) -> None:
    """Upgrade a processor's prompt and renames.

    A language model keeps the tokens that it learnt, and a rename did not know its question's name.
    """
    if (saved.get("prompt") or {}).get("name") == "likelihood":
        saved["prompt"] |= {"drops_short_names": True, "tokenizes_parts": True, "weighs_evenly": True}
    if (saved.get("prompt") or {}).get("name") == "letters":
        saved["prompt"]["joins_only_spaces"] = True
    for rename in saved.get("renames", ()):
        rename |= {"question": None, "other_questions": []}


def _upgrade_hypotheses(prompt: Stored) -> None:
    """Have a prompt keep the hypotheses and the shares of the bias that its model was measured with."""
    if prompt.get("name") == "likelihood":
        prompt |= {"reads_stems": True, "debiases_bare": True}
    if prompt.get("name") == "entailment":
        prompt |= {"reads_stems": True, "drops_verbs": True, "keeps_braces": True}


def upgrade_processor(saved: Stored, version: int) -> None:
    if version < 4:
        _upgrade_wording(saved)
    if version < 5:
        _upgrade_hypotheses(saved.get("prompt") or {})


def upgrade_manifest(saved: Stored, version: int) -> None:
    """Upgrade the `encoding.json` of an encoded folder."""
    if version < 2:
        _upgrade_wording(saved["processor"])
    if version < 3:
        _upgrade_hypotheses(saved["processor"].get("prompt") or {})
        saved["splits"] = list(saved.pop("records"))


def upgrade_frequencies(saved: Stored, version: int) -> None:
    """Upgrade the label frequencies.

    Version 1 counted by a question's name, so its counts go to any question of that name and type.
    """
    if version < 2:
        questions: dict[tuple[str, str], dict[str, float]] = {}
        for key, count in saved.pop("counts").items():
            kind, name, option = key.split("\x1f", 2)
            questions.setdefault((kind, name), {})[option] = count
        saved["questions"] = [
            {"type": kind, "name": name, "key": "", "counts": counts} for (kind, name), counts in questions.items()
        ]


def upgrade_policy(saved: Stored, version: int) -> None:
    """Upgrade a policy. Version 1 counted only distinct states, so each is taken to have come once.

    It was measured on raw scores, and holds only for those.
    """
    if version < 2:
        saved |= {"debias": False, "offsets": {}}
    if version < 2 and (traffic := saved["traffic"]):
        answered = [sum(question["options"].values()) for question in traffic["questions"].values()]
        traffic["volume"] = {"records": max(answered, default=0), "empty": 0, "commonest": 1}
        for question in traffic["questions"].values():
            question.setdefault("less_familiar", {})


def upgrade_config(saved: Stored, version: int) -> None:
    """Upgrade a model's config.

    Up to version 3 a config also held calibration, which `add_calibration` reads. Version 1 named no readout.
    """
    if version < 4:
        saved.pop("temperatures", None)
        saved.pop("thresholds", None)
        saved["readout"] = saved.get("readout") or ("similarity" if saved.get("pooling") else "pointer")


def add_calibration(policy: Stored, config: Stored, keys: Mapping[str, tuple[str, str]]) -> None:
    """Give a policy of version 1 what the config beside it says, since that counted where the two differed.

    Args:
        keys: The key and the type of each of the model's questions, for thresholds that know only a name.
    """
    policy["temperatures"] = dict(config.get("temperatures") or {})
    thresholds = config.get("thresholds") or {"error_rate": None, "questions": {}}
    shown = (by_cut.get("") or next(iter(by_cut.values())) for by_cut in policy["measurements"].values())
    measured = {measurement["name"]: measurement["threshold"] for measurement in shown}
    rate = thresholds["error_rate"]
    policy["debias"] &= not policy["temperatures"] and rate is None
    if rate == policy["error_rate"] and thresholds["questions"] == measured:
        return
    policy["error_rate"] = rate
    policy["measurements"] = {}
    for name, threshold in thresholds["questions"].items():
        if name in keys:
            key, kind = keys[name]
            policy["measurements"][key] = {"": {"name": name, "type": kind, "error_rate": rate, "threshold": threshold}}
        elif threshold is not None:
            warn("Some of this model's thresholds do not say what their question asks. Calibrate it again to use them.")


def trained_on_of(policy: Stored) -> Stored | None:
    """Return the record of training states that a policy of version 1 held. An empty one meant that none was kept."""
    digests = policy["trained_on"] if policy.get("format_version") == 1 else None
    return digests and {"digests": digests, "is_whole": digests["shape"] != [0]}


def upgrade_sequences(sequences: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return the sequences with the columns and counters that version 1 lacked. A digest of -1 is unknown."""
    counts = ragged.lengths_of(sequences["question_types"])
    columns: dict[str, Any] = {
        "state_digests": ragged.as_lists(np.full(counts.sum(), -1), counts),
        "weights": ragged.as_lists(np.ones(counts.sum(), np.float32), counts),
        "asked": ragged.as_lists(pa.nulls(counts.sum(), pa.binary()), counts),
        **dict(zip(sequences.column_names, sequences.columns)),
    }
    zeros = {counter.name: 0 for counter in schema.field("stats").type}
    columns["stats"] = [zeros | counted for counted in columns["stats"].to_pylist()]
    return pa.Table.from_pydict(columns, schema)
