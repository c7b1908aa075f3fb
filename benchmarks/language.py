"""A language model's own head: on MCTest, whose records bring their own questions, and on EmoBank's fixed options.

Every row uses the defaults of `train` apart from what it names, and is scored on test records.
"""

import random
import tempfile
import time

from . import inputs

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
POINTER = {"option_layout": "sequential", "lora_rank": 16, "num_train_epochs": 1}
# name: (data set, backbone, training records, settings)
ROWS = {
    "likelihood-0": ("mctest", SMALL, 0, {"option_layout": "likelihood"}),
    "letters-0": ("mctest", SMALL, 0, {"option_layout": "letters"}),
    "360m-likelihood-0": ("mctest", LARGER, 0, {"option_layout": "likelihood"}),
    "360m-letters-0": ("mctest", LARGER, 0, {"option_layout": "letters"}),
    "defaults-100": ("mctest", SMALL, 100, {}),
    "defaults-300": ("mctest", SMALL, 300, {}),
    "pointer-100": ("mctest", SMALL, 100, POINTER),
    "emobank": ("emobank", inputs.TOKENIZER, 1800, {}),
}


def splits_of(data, name, count):
    splits = {split: inputs.read(data, name, split) for split in ("train", "validation", "test")}
    if name == "mctest":
        return {**splits, "train": splits["train"][:count]}
    return {split: random.Random(0).sample(splits[split], size) for split, size in zip(splits, (count, 150, 300))}


def main():
    parser = inputs.parser(__doc__, reference=None)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    args = parser.parse_args()
    inputs.one_core()
    import processors
    from processors.methods.likelihood.plan import LanguagePlan

    LanguagePlan.shows_untrained = False  # it has rows of its own
    for row in args.rows:
        name, backbone, count, settings = ROWS[row]
        splits, start = splits_of(args.data, name, count), time.process_time()
        with tempfile.TemporaryDirectory() as folder:
            if count:
                evaluation = processors.train(splits, backbone, folder, **settings).evaluation
            else:
                evaluation = processors.evaluate(backbone, splits["test"], reorder=0, **settings)
        minutes = (time.process_time() - start) / 60  # with calibration and scoring
        for kind, of_type in evaluation.summary["by"]["type"].items():
            figures = {metric: of_type[metric] for metric in ("questions", "accuracy", "nll")}
            spans = {
                metric: [round(bound, 3) for bound in of_type["intervals"][metric]] for metric in ("accuracy", "nll")
            }
            baseline = {metric: round(of_type["baseline"][metric], 3) for metric in spans}
            inputs.report(row=row, type=kind, **figures, intervals=spans, baseline=baseline, cpu_minutes=minutes)


if __name__ == "__main__":
    main()
