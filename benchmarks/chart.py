"""Draw the README's speed chart: python benchmarks/chart.py results.json docs/images/speed.png"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

ROWS = ["exponential", "normal", "gamma", "beta", "poisson", "binomial", "categorical, 10⁴"]
ROWS += ["table", "rejection", "sobol", "integral", "self-normalised", "importance"]


def main(results: Path, picture: Path) -> None:
    measured = json.loads(results.read_text(encoding="utf-8"))["throughput"]
    found = {result["row"]: result for result in measured if result["dtype"] == "float32"}
    shown = [found[row] for row in reversed(ROWS) if row in found]
    figure, ax = pyplot.subplots(figsize=(7.5, 4.4), layout="constrained")
    bars = ax.barh([result["row"] for result in shown], [result["ratio"] for result in shown])
    ax.bar_label(bars, [f"{r['ratio']:.1f}× {r['fastest']}" for r in shown], padding=4, fontsize=9)
    ax.axvline(1, color="black", linewidth=1)
    ax.set(xlabel="speed over the fastest peer (float32, CPU)", xmargin=0.22, ymargin=0.02)
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
