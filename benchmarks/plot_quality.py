"""Draws what `quality` printed: `python -m benchmarks.plot_quality RESULTS OUT.png`."""

import sys

import matplotlib.pyplot as plt
import pandas as pd

METHODS = {
    "regression": ("frozen embeddings with logistic regression", "#5f6875", "s"),
    "setfit": ("SetFit", "#c9772b", "D"),
    "frozen": ("jev-dataset, --freeze-backbone", "#6aa3e8", "^"),
    "default": ("jev-dataset", "#0b3c7a", "o"),
}


def main(results, output):
    table = pd.read_json(results, lines=True).query("method in @METHODS")
    figure, axes = plt.subplots(1, table.row.nunique(), figsize=(12, 3.2), layout="constrained")
    for axis, (row, runs) in zip(axes, table.groupby("row")):
        metric = "accuracy" if runs.accuracy.notna().any() else "f1"
        for method, method_runs in runs.groupby("method"):
            label, colour, marker = METHODS[method]
            axis.scatter(method_runs.passes, method_runs[metric], color=colour, marker=marker, label=label, alpha=0.85)
        axis.set(title=row, xlabel="CPU time, in passes", ylabel=metric, xlim=0)
        axis.margins(0.15)
        axis.spines[["top", "right"]].set_visible(False)
    legend = {label: handle for axis in axes for handle, label in zip(*axis.get_legend_handles_labels())}
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.savefig(output, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
