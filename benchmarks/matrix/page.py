"""The table and the chart, from the results of all platforms."""

import json
import math
import re
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import OURS
from benchmarks.matrix.timing import CAP

RESULTS = Path(__file__).parents[1] / "results"
DOCS = Path(__file__).parents[2] / "docs"
AHEAD, NEAR_THE_FLOOR = 2.0, 1.3
# Why a row falls short, by a pattern of "work; input; platform". The first that matches applies.
CAUSES = {
    r"compiling": "numba compiles the kernels, once on each machine",
    r"^cold": "half of ours is Spark's start; then the fit and the UDF each start Python workers",
    r"each on its defaults": "100 trees without a depth limit, against 20 of depth 5",
    r"(save|load);.*Connect": "each file is a Spark job, as for the peer",
    r"^linear fit.*Connect": "Spark caches the rows, and converts them to Arrow for each pass",
    r"transform; 150 x 5": "building the plan takes longer than the job",
    r"transform; 100 other": "each projection, and the UDF's queue, copies the passing columns",
    r"transform; 200 partitions": "besides the floor, each task loads the UDF and scores a batch",
    r"^(linear|forest) transform; 10k": "rows cross to Python, and the UDF's queue copies them",
    r"^linear transform; (sparse|100 classes)": "it scores in Python, MLlib in the JVM",
    r"^linear transform": "Spark plans a term for each feature, and boxes the vectors' numbers",
    r"transform.*Spark 3": "besides the floor: the model, and the trip through pandas",
    r"transform": "besides the floor: the model, and up to 0.1 s of planning",
    r"^linear fit; regression": "one pass, plus planning and the products of the features",
    r"^linear fit": "the rows cross to Python in each of two or more passes",
    r"^network fit": "our defaults train on to a higher accuracy",
    r"^evaluate": "a job through Python, against one within the JVM",
}
HEAD = f"""# Benchmark matrix

`python -m benchmarks` writes this page. [Benchmarks](benchmarks.md#the-matrix) has the method.

![Our speed against the best peer's](benchmark-matrix.png)

Rows are ranked by the best peer's time over ours, the worst first. The aim is {AHEAD:g}x, or a time
within {NEAR_THE_FLOOR}x of the floor; a row that misses both has its cause. Times are seconds, with
held-out accuracy or R² in brackets. A peer marked > was stopped, at {CAP} times our time or 3 s.
"""
HEADER = "| work | input | ours | peers | floor | ratio | cause |\n|---|---|---|---|---|---|---|"


def best_peer(row):
    peers = [own for name, own in row["times"].items() if name != OURS]
    return min(peers, key=lambda own: own["seconds"], default={"seconds": math.inf})


def ratio_of(row):
    return best_peer(row)["seconds"] / row["times"][OURS]["seconds"]


def meets_the_aim(row):
    near_the_floor = row["times"][OURS]["seconds"] <= NEAR_THE_FLOOR * (row["floor"] or 0)
    return ratio_of(row) >= AHEAD or near_the_floor


def with_peers(rows):
    return [row for row in rows if len(row["times"]) > 1]


def cause_of(row):
    if meets_the_aim(row):
        return "" if ratio_of(row) >= AHEAD else "at the floor"
    key = f"{row['work']}; {row['input']}; {row['platform']}"
    return next(
        (cause for pattern, cause in CAUSES.items() if re.search(pattern, key)), "not known"
    )


def line_of(row):
    def shown(own):
        accuracy = f" ({own['accuracy']:.3f})" if "accuracy" in own else ""
        return f"{'>' * ('capped' in own)}{own['seconds']:g}{accuracy}"

    peers = ", ".join(f"{name} {shown(own)}" for name, own in row["times"].items() if name != OURS)
    ratio = f"{'>' * ('capped' in best_peer(row))}{ratio_of(row):.1f}x" if peers else ""
    times = (shown(row["times"][OURS]), peers or "none on Spark", row["floor"] or "")
    return f"| {' | '.join(map(str, (row['work'], row['input'], *times, ratio, cause_of(row))))} |"


def section_of(rows):
    rivalled = with_peers(rows)
    count = f"{sum(map(meets_the_aim, rivalled))} of {len(rivalled)} rows with a peer meet the aim."
    return "\n".join([f"## {rows[0]['platform']}\n", f"{count}\n", HEADER, *map(line_of, rows), ""])


def write():
    results = (json.loads(file.read_text()).values() for file in sorted(RESULTS.glob("*.json")))
    platforms = sorted((sorted(rows, key=ratio_of) for rows in results), key=len, reverse=True)
    (DOCS / "benchmark-matrix.md").write_text("\n".join([HEAD, *map(section_of, platforms)]))
    chart(with_peers(platforms[0])).savefig(DOCS / "benchmark-matrix.png", dpi=90)


def kind_of(row):
    return re.sub(
        r"^\w+ (save|load|predict).*|^(evaluate|cold \S+\w|run\w+).*", r"\1\2", row["work"]
    )


def chart(rows):
    """A line for each kind of work, with a dot for each input."""
    kinds = {}
    for row in rows:
        kinds.setdefault(kind_of(row), []).append(row)
    order = sorted(kinds, key=lambda kind: ratio_of(kinds[kind][len(kinds[kind]) // 2]))
    figure = Figure(figsize=(8.5, 0.3 * len(order) + 1.3), layout="constrained")
    axes = figure.subplots()
    for at, kind in enumerate(order):
        for row in kinds[kind]:
            colour = "tab:blue" if ratio_of(row) >= 1 else "tab:red"
            marker = ">" if "capped" in best_peer(row) else "o"
            axes.plot(ratio_of(row), at, marker, color=colour, alpha=0.6)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(order)), order)
    axes.set(xscale="log", title=f"{rows[0]['platform']}, two cores: a dot for each input")
    axes.set_xlabel(
        "times faster than the best of MLlib and xgboost.spark (▶: the peer was stopped)"
    )
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.grid(alpha=0.3)
    return figure


if __name__ == "__main__":
    write()
