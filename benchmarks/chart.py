"""Draws the figures that `compare.py --json` wrote.

Usage: python benchmarks/chart.py FIGURES.json CHART.svg
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

SIDES = {
    "pumice": ("Pumice", "#d1495b"),
    "compiled": ("CUDA, compiled", "#00798c"),
    "eager": ("CUDA, eager", "#8fb8c0"),
    "ncnn": ("ncnn", "#8d8d8d"),
    "ONNX Runtime": ("ONNX Runtime WebGPU", "#c4c4c4"),
}


def main() -> None:
    rows = [row for row in json.loads(Path(sys.argv[1]).read_text()) if row["precision"] == "fp16"]
    sides = {side: style for side, style in SIDES.items() if any(side in row for row in rows)}
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(10, 4), layout="constrained")
    for place, (side, (label, colour)) in enumerate(sides.items()):
        bars = [
            (at + (place - (len(sides) - 1) / 2) * 0.17, row[side] / row["compiled"])
            for at, row in enumerate(rows)
            if side in row
        ]
        axes.bar([x for x, _ in bars], [y for _, y in bars], 0.17, label=label, color=colour)
    axes.set_xticks(range(len(rows)), [row["workload"] for row in rows], rotation=20, ha="right")
    axes.set_yscale("log")
    ticks = [x for x in (0.5, 1, 2, 5, 10, 20, 50) if x <= axes.get_ylim()[1]]
    axes.set_yticks(ticks, map(str, ticks))
    axes.set_ylabel("Time over compiled CUDA's (lower is better)")
    axes.axhline(1, color="black", linewidth=0.5)
    axes.legend(ncols=5, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
    figure.savefig(sys.argv[2])


if __name__ == "__main__":
    main()
