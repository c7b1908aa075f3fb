"""What a small table automates, and how often its threshold misses 5% on the rows that were not drawn.

Each draw takes its rows from ten Banking77 intents, and every twentieth picks ten others.
"""

import random
import tempfile
import warnings

import numpy as np
import pandas as pd

from . import inputs
from .after_launch import ASKED, table


def main():
    parser = inputs.parser(__doc__, reference=None)
    parser.add_argument("--rows", type=int, default=400)
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--fine-tune", action="store_true")
    parser.add_argument("--epochs", type=int, help="of fine-tuning, in place of the default")
    parser.add_argument("--backbone", default=inputs.ENCODER)
    args = parser.parse_args()
    inputs.one_core()
    warnings.simplefilter("ignore")
    import processors

    from .passes import cached_vectors

    if not args.fine_tune:
        cached_vectors().start()
    every = pd.concat([table(args.data, "banking77", split) for split in ("train", "validation", "test")])
    outcomes = []
    for draw in range(args.draws):
        intents = random.Random(draw if args.fine_tune else draw // 20).sample(sorted(set(every.intent)), 10)
        rows = every[every.intent.isin(intents)].sample(frac=1, random_state=draw)
        settings = {"questions": ASKED, "freeze_backbone": not args.fine_tune, "num_train_epochs": args.epochs}
        with tempfile.TemporaryDirectory() as folder:
            predict = processors.train(rows[: args.rows], args.backbone, folder, **settings).predictor
        deployed = processors.evaluate(predict, rows[args.rows :], resamples=0, reorder=0).summary["deployed"]
        outcomes.append((deployed["coverage"], deployed["error"] or 0))
    coverage, error = np.transpose(outcomes)
    shares = {"automated": coverage.mean(), "draws_with_none": (coverage == 0).mean(), "misses": (error > 0.05).mean()}
    inputs.report(rows=args.rows, draws=args.draws, **shares, error=(coverage @ error) / coverage.sum())


if __name__ == "__main__":
    main()
