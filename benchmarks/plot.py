"""Draws the ratios that `encoding` and `training` printed: `python -m benchmarks.plot ENCODING TRAINING OUT.png`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

PANELS = {
    "File to encoded rows": {"any2jev": "any2jev", "ours": "jev-dataset", "with_fastokens": "with fastokens"},
    "Training, questions a second": {
        "row_per_question": "a row per question",
        "any2jev": "any2jev",
        "sorted": "sorted by length",
        "ours": "jev-dataset",
    },
}
COLOURS = {
    "ours": "#1f6fd0",
    "with_fastokens": "#0b3c7a",
    "any2jev": "#9aa3af",
    "sorted": "#5f6875",
    "row_per_question": "#cdd2d9",
}


def main(encoding, training, output):
    figure, axes = plt.subplots(1, 2, figsize=(11, 3.6), layout="constrained")
    for axis, path, (title, series) in zip(axes, (encoding, training), PANELS.items()):
        rows = [json.loads(line) for line in Path(path).read_text().splitlines()]
        for step, (key, label) in enumerate(series.items()):
            places = [index + (step + 0.5) * 0.8 / len(series) - 0.4 for index in range(len(rows))]
            bars = axis.bar(places, [row[key] for row in rows], 0.76 / len(series), label=label, color=COLOURS[key])
            axis.bar_label(bars, fmt="%.1f", fontsize=8)
        axis.axhline(1, color="black", linewidth=0.6)
        axis.set_xticks(range(len(rows)), [row["data"] for row in rows])
        axis.set(title=title, ylabel="times the reference")
        axis.margins(y=0.25)
        axis.legend(frameon=False, fontsize=8, ncols=2)
        axis.spines[["top", "right"]].set_visible(False)
    figure.savefig(output, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
