"""What admission, eviction and half-size rows add to a step.

A table with the option and one without take the same batches in turns, in one process. `full`
tables start with every key. `empty` ones start with none, so that filters hold keys back. A
`Capacity` is a share of the workload's keys.
"""

import argparse
import itertools
import statistics
from dataclasses import replace

import run_ours
import workloads

import tf_embedvar as ev

OPTIONS = {
    "CounterFilter": lambda rows: {"admission": ev.CounterFilter(3)},
    "BloomFilter": lambda rows: {"admission": ev.BloomFilter(3, rows)},
    "StepsToLive": lambda rows: {"eviction": ev.StepsToLive(50, every=100)},
    "L2Threshold": lambda rows: {"eviction": ev.L2Threshold(1e-3, every=100)},
    "Capacity 95%": lambda rows: {"eviction": ev.Capacity(max(rows * 19 // 20, 10_000))},
    "Capacity 25%": lambda rows: {"eviction": ev.Capacity(max(rows // 4, 10_000), "lfu")},
    "float16": lambda rows: {"row_dtype": "float16"},
}
TURN = 10


def time_both(work: workloads.Workload, options, inputs: list) -> list[list[float]]:
    groups = [run_ours.make_layers(work), run_ours.make_layers(work, options)]
    steps = [run_ours.make_step(work, layers, "list") for layers in groups]
    times = [[], []]
    for step in steps:
        workloads.step_times(step, inputs[: workloads.WARMUP_STEPS])
    for first in range(workloads.WARMUP_STEPS, len(inputs), TURN):
        for step, own in zip(steps, times, strict=True):
            own += workloads.step_times(step, inputs[first : first + TURN], warm_up=0)
    for layer in itertools.chain(*groups):
        layer.table.close()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=["criteo", "wide"])
    parser.add_argument("--options", nargs="+", default=list(OPTIONS), choices=list(OPTIONS))
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args()
    print("| Workload | Option | Mean | Median | Slowest | Slowest without |")
    print("|---|---|--:|--:|--:|--:|")
    for name, resident in itertools.product(args.workloads, (True, False)):
        work = replace(workloads.WORKLOADS[name], steps=args.steps, resident=resident)
        inputs = run_ours.make_inputs(work, "list")
        for option in args.options:
            plain, ours = time_both(work, OPTIONS[option], inputs)
            changes = (f(ours) / f(plain) - 1 for f in (statistics.mean, statistics.median))
            cells = [f"`{name}`, {'full' if resident else 'empty'}", option]
            cells += [
                *(f"{x:+.0%}" for x in changes),
                f"{max(ours):.0f} ms",
                f"{max(plain):.0f} ms",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
