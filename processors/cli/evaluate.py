"""Score a model, or a file of saved responses, and find a threshold.

It reports accuracy, NLL, Brier, ECE, F1 for nouls, MAE and RPS for scores, and coverage at an error rate: overall
and by group, beside the label-frequency baseline, with 95% intervals that resample records.
"""

import argparse
import os
import warnings
from typing import Any

from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a Hub id, or a file with one System One response for each record")
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("--error-rate", type=flags.share, default=0.05, metavar="RATE", help="among automated answers (default: 0.05)")
    add("--compare", metavar="OTHER", help="a second model or file, for a paired interval of the difference")
    add("--report", metavar="HTML", help="write a page with plots, confusion tables and the most confident mistakes")
    add("--resamples", type=int, default=200, metavar="N", help="bootstrap samples (default: 200; 0 for no intervals)")
    add(
        "--reorder",
        type=int,
        default=200,
        metavar="N",
        help="records to ask again with reversed options (default: 200)",
    )
    add("--seed", type=int, default=0, help="default: 0")
    flags.add_json(parser)
    flags.add_predictor(parser)
    flags.add_reading(parser, "the only one, or test")


def _frequencies(args: argparse.Namespace, data: Any) -> tuple[Any, str]:
    from jev_dataset import load
    from jev_dataset.loading import scan

    from ..backbones import find_file
    from ..scoring import FREQUENCIES_FILE, count_labels, read_frequencies

    if not os.path.isfile(args.model) and (stored := find_file(args.model, FREQUENCIES_FILE, flags.model(args))):
        return read_frequencies(stored), "the model's training data"
    if args.split != "train" and "train" in scan(args.data, **flags.reading(args)):
        return count_labels([load(args.data, split="train", **flags.loading(args))]), "the train split"
    return count_labels([data]), "the scored data itself"


def _score(name: str, args: argparse.Namespace, data: Any, frequencies: Any) -> tuple[Any, Any, Any]:
    from ..scoring import score_model, score_responses

    if os.path.isfile(name):
        return *score_responses(name, data, frequencies), None
    from ..prediction import Predictor

    predictor = Predictor.from_pretrained(name, **flags.model(args))
    scored, baseline = score_model(predictor, data, frequencies)
    return scored.tempered(predictor.model.config.temperatures), baseline, predictor


def _print(summary: dict[str, Any], other: str | None) -> None:
    from ..evaluation.bootstrap import METRICS
    from ..report import threshold_advice
    from .terminal import print_beside_baseline, print_table, say

    def interval(row: dict[str, Any], name: str) -> str:
        return " to ".join(f"{end:.3f}" for end in row["intervals"].get(name, []))

    for name, groups in summary["by"].items():
        if len(groups) > 1:
            print_beside_baseline(f"By {name}", name, groups, METRICS[:-1])
    names = [name for name in METRICS if summary[name] is not None]
    title = (
        f"{summary['questions']:,} questions in {summary['records']:,} records; the baseline's frequencies "
        f"are from {summary['baseline_from']}"
    )
    print_table(
        title,
        ["metric", "value", "95% interval", "baseline"],
        [[name, summary[name], interval(summary, name), summary["baseline"][name]] for name in names],
    )
    if difference := summary.get("difference"):
        print_table(
            f"Minus {other}, paired",
            ["metric", "difference", "95% interval"],
            [[name, difference[name], interval(difference, name)] for name in names],
        )
    if (reordered := summary["reordered"]) and reordered["questions"]:
        say(
            f"Reversing the options changed {reordered['changed']:,} of {reordered['questions']:,} "
            f"answers ({reordered['rate']:.1%})."
        )
    say(threshold_advice(summary))


def run(args: argparse.Namespace) -> None:
    from jev_dataset import JevWarning
    from jev_dataset.outputs import staged_file

    from ..evaluation.bootstrap import paired
    from ..evaluation.calibration import COLLAPSED, has_collapsed
    from ..evaluation.metrics import Outcomes
    from ..evaluation.summary import SummaryOptions, summarise
    from ..report import to_html
    from ..scoring import order_sensitivity
    from .inputs import load_split, protect_inputs
    from .terminal import print_json

    if args.report:
        protect_inputs(args.report, args, args.model, args.compare)
    data = load_split(args, "test")
    frequencies, origin = _frequencies(args, data)
    scored, baseline, predictor = _score(args.model, args, data, frequencies)
    summary = {
        **summarise(scored, baseline, SummaryOptions(args.error_rate, args.resamples, args.seed)),
        "baseline_from": origin,
    }
    summary["reordered"] = (
        order_sensitivity(predictor, data, args.reorder, args.seed) if predictor and args.reorder > 0 else None
    )
    if args.compare:
        other = _score(args.compare, args, data, frequencies)[0]
        if len(other) != len(scored) or (other.tags["question"] != scored.tags["question"]).any():
            raise ValueError("the two did not answer the same questions, so they cannot be paired")
        summary["difference"] = paired(
            Outcomes(scored), Outcomes(other), scored.records, args.error_rate, args.resamples, args.seed
        )
    if has_collapsed(scored, baseline):
        warnings.warn(COLLAPSED, JevWarning, stacklevel=2)
    if args.report:
        title = " on ".join(os.path.basename(os.path.abspath(name)) for name in (args.model, args.data))
        with staged_file(args.report) as path:
            path.write_text(to_html(title, summary, scored, data), encoding="utf-8")
    if args.json:
        print_json(summary)
    else:
        _print(summary, args.compare)
