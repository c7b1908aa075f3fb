"""Fit a temperature on held-out data, and store it with the model."""

import argparse
import warnings
from pathlib import Path

from . import flags

_SHOWN = ("accuracy", "nll", "brier", "ece")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model's folder")
    parser.add_argument("data", metavar="DATA", help=flags.DATA_HELP)
    parser.add_argument("--by-type", action="store_true", help="one temperature for each question type")
    flags.add_json(parser)
    flags.add_predictor(parser)
    flags.add_reading(parser, "the only one, or validation")


def run(args: argparse.Namespace) -> None:
    from jev_dataset import JevWarning

    from ..evaluation.calibration import COLLAPSED, fit_temperatures, has_collapsed
    from ..evaluation.metrics import Outcomes
    from ..prediction import Predictor
    from ..saved import store_temperatures
    from ..scoring import count_labels, score_model
    from .inputs import load_split
    from .terminal import print_json, print_table, say

    if not Path(args.model).is_dir():
        raise FileNotFoundError(f"{args.model}: no such folder; download a model from the Hub before calibrating it")
    data = load_split(args, "validation")
    if args.split == "test":
        warnings.warn("Fitting on the test split makes its figures too good.", JevWarning, stacklevel=2)
    predictor = Predictor.from_pretrained(args.model, **flags.model(args))
    scored, baseline = score_model(predictor, data, count_labels([data]))
    stages = {"before": predictor.model.config.temperatures, "after": fit_temperatures(scored, args.by_type)}
    found = {stage: Outcomes(scored.tempered(temperatures)).summary() for stage, temperatures in stages.items()}
    if has_collapsed(scored.tempered(stages["after"]), baseline):
        warnings.warn(COLLAPSED, JevWarning, stacklevel=2)
    store_temperatures(Path(args.model), predictor.model.config, stages["after"])
    if args.json:
        print_json({"temperatures": stages["after"], **found})
        return
    print_table(
        f"On {len(scored):,} questions",
        ["", *_SHOWN],
        [[stage, *(row[name] for name in _SHOWN)] for stage, row in found.items()],
    )
    say(
        "Stored the temperatures "
        f"{', '.join(f'{kind} {value:.3f}' for kind, value in stages['after'].items())} in {args.model}"
    )
