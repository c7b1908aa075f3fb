"""Macro-F1 and calibration with and without `class_weight`, on a draw of Banking77 with Zipf's frequencies."""

import tempfile
import warnings

import numpy as np
import pandas as pd

from . import inputs
from .after_launch import ASKED, table


def skewed(rows, order, most, fewest):
    """Return the first rows of each intent: `most` of the commonest, and that over its rank of each other one."""
    sizes = {intent: max(fewest, round(most / rank)) for rank, intent in enumerate(order, 1)}
    return pd.concat([group[: sizes[intent]] for intent, group in rows.groupby("intent")])


def main():
    parser = inputs.parser(__doc__, reference=None)
    parser.add_argument("--fine-tune", action="store_true")
    args = parser.parse_args()
    inputs.one_core()
    warnings.simplefilter("ignore")
    import processors

    train, validation, test = (table(args.data, "banking77", split) for split in ("train", "validation", "test"))
    order = np.random.default_rng(0).permutation(sorted(set(train.intent)))
    splits = {"train": skewed(train, order, 160, 2), "validation": skewed(validation, order, 40, 0)}
    for class_weight in (None, "balanced"):
        settings = {"questions": ASKED, "freeze_backbone": not args.fine_tune, "class_weight": class_weight}
        with tempfile.TemporaryDirectory() as folder:
            predict = processors.train(splits, inputs.ENCODER, folder, **settings).predictor
        even, as_trained = (
            processors.evaluate(predict, rows, resamples=0, reorder=0).summary
            for rows in (test, skewed(test, order, 80, 1))
        )
        figures = {"macro_f1": even["macro_f1"], "skewed_macro_f1": as_trained["macro_f1"], "ece": as_trained["ece"]}
        inputs.report(class_weight=class_weight, rows=len(splits["train"]), **figures)


if __name__ == "__main__":
    main()
