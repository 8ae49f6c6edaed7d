"""Runs tf_embedvar beside its peers, and prints Markdown tables of times and ratios."""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from environments import python_for

HASH_PEERS, FIXED_PEERS = ("tfra", "deepray"), ("tf_dense", "fbgemm")
PEERS = (*HASH_PEERS, *FIXED_PEERS)
FAR_BEHIND = 1.7  # a rival this much slower than the best one is measured only once


@dataclass(frozen=True)
class Case:
    label: str
    workload: str
    change: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Suite:
    """Each column is `runner` or `runner:form`. The ratio is the best rival over the subject."""

    title: str
    cases: Sequence[Case]
    rivals: Sequence[str] = PEERS
    subject: str = "ours"
    others: Sequence[str] = ()


def plain(*workloads: str) -> list[Case]:
    return [Case(f"`{name}`", name) for name in workloads]


def new_keys(tables: int) -> dict:
    return {"rows": [2**40] * tables, "skew": 0, "resident": False, "steps": 20}


SUITES = {
    "steps": Suite(
        "Milliseconds a step",
        plain("criteo", "wide", "bags"),
        others=["ours:stacked"],
    ),
    "lookups": Suite(
        "Milliseconds a lookup",
        plain("score", "serve"),
        rivals=HASH_PEERS,
        subject="serving:live",
        others=[
            *FIXED_PEERS,
            *("serving:stacked", "serving:int8", "serving:portable", "serving:loaded", "ours"),
        ],
    ),
    "shapes": Suite(
        "Milliseconds a step, other shapes",
        [
            Case("`criteo`, width 20", "criteo", {"dim": 20}),
            Case("`criteo`, width 100", "criteo", {"dim": 100}),
            Case("`criteo`, batch 1,024", "criteo", {"batch": 1024}),
            Case("`criteo`, batch 16,384", "criteo", {"batch": 16384, "steps": 30}),
            Case("`wide`, width 20", "wide", {"dim": 20}),
            Case("`wide`, width 100, batch 10,000", "wide", {"dim": 100, "batch": 10000}),
            Case("`bags` of 5, width 100", "bags", {"dim": 100, "bag": 5}),
            Case("`bags` of 75, width 20", "bags", {"dim": 20, "bag": 75, "batch": 512}),
        ],
    ),
    "new": Suite(
        "Milliseconds a step in which every key is new",
        [Case("`criteo`", "criteo", new_keys(26)), Case("`wide`", "wide", new_keys(1))],
        rivals=HASH_PEERS,
    ),
    "layers": Suite(
        "Milliseconds a step, 26 layers against one group",
        plain("criteo", "score", "serve"),
        rivals=["ours:layers"],
    ),
    "ssd": Suite(
        "Milliseconds a step with a tenth of each large table in memory",
        plain("criteo"),
        rivals=["deepray:ssd"],
        subject="ssd:cached",
        others=["ours", "ssd:uncached", "ssd:rocksdb"],
    ),
    "fit": Suite(
        "Milliseconds a step of model.fit",
        [*plain("criteo"), Case("`criteo`, batch 256", "criteo", {"batch": 256})],
        rivals=["fit:stock"],
        subject="fit:group",
        others=["fit:layers", "fit:dense_only"],
    ),
}


def measure(column: str, case: Case) -> float:
    runner, _, form = column.partition(":")
    command = [python_for(runner), Path(__file__).with_name(f"run_{runner}.py"), case.workload]
    command += ["--change", json.dumps(case.change), *(["--form", form] if form else [])]
    result = subprocess.run(command, capture_output=True, text=True)
    lines = [line for line in result.stdout.splitlines() if line.startswith('{"system"')]
    if not lines:
        raise SystemExit(f"{column} failed on {case.label}:\n{result.stderr[-3000:]}")
    return json.loads(lines[0])["ms"]


def run(suite: Suite, rounds: int, without: Sequence[str]) -> None:
    rivals = [rival for rival in suite.rivals if rival not in without]
    columns = [*rivals, suite.subject, *(other for other in suite.others if other not in without)]
    print(f"\n{suite.title}\n\n| | {' | '.join(columns)} | ratio |")
    print("|---" + "|--:" * (len(columns) + 1) + "|", flush=True)
    for case in suite.cases:
        times = defaultdict(list)
        for _ in range(rounds):  # in turns, so that a drift of the machine reaches all alike
            for column in columns:
                first = {name: times[name][0] for name in rivals if name in times}
                if column in first and first[column] > FAR_BEHIND * min(first.values()):
                    continue
                times[column].append(measure(column, case))
        print(case.label, dict(times), file=sys.stderr)
        medians = {column: statistics.median(times[column]) for column in columns}
        ratio = min(medians[rival] for rival in rivals) / medians[suite.subject]
        cells = " | ".join(f"{ms:.2f}" for ms in medians.values())
        print(f"| {case.label} | {cells} | {ratio:.2f} |", flush=True)


def run_saving() -> None:
    for system in ("tfra", "ours"):
        script = Path(__file__).with_name("run_saving.py")
        subprocess.run([python_for(system), script], stderr=subprocess.DEVNULL, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*SUITES, "saving"]
    parser.add_argument(
        "suites", nargs="*", default=["steps", "lookups"], help=f"of {', '.join(names)}"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--without", action="append", default=[], choices=PEERS)
    args = parser.parse_args()
    if unknown := set(args.suites) - set(names):
        parser.error(f"no suite is called {unknown.pop()}. Choose from {', '.join(names)}.")
    for name in args.suites:
        run_saving() if name == "saving" else run(SUITES[name], args.rounds, args.without)


if __name__ == "__main__":
    main()
