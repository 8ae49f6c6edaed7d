"""Exports of a GroupEmbedding: as a runner for compare.py, or with no arguments a report."""

import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import run_ours
import tensorflow as tf
import workloads

import tf_embedvar as ev


def make_model(work: workloads.Workload, stacked: bool = False) -> keras.Model:
    layers = run_ours.make_layers(work)
    bag = (work.bag,) if work.bag > 1 else ()
    if stacked:
        ids = keras.Input((len(layers), *bag), dtype="int64")
    else:
        ids = [keras.Input(bag, dtype="int64") for _ in layers]
    return keras.Model(ids, ev.GroupEmbedding(layers, concat=stacked, name="group")(ids))


def measure(work: workloads.Workload, form: str) -> list[float]:
    """`live` and `portable` go through LiveModel, and `loaded` through tf.saved_model.load."""
    inputs = run_ours.make_inputs(work, form)
    with tempfile.TemporaryDirectory() as folder:
        model = make_model(work, stacked=form == "stacked")
        ev.serving.export(model, folder, form == "portable", "int8" if form == "int8" else None)
        loaded = (tf.saved_model.load if form == "loaded" else ev.serving.LiveModel)(folder)
    return workloads.step_times(loaded.serve if form == "loaded" else loaded, inputs)


def seconds(work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def report_exports(model: keras.Model, folder: Path) -> None:
    print("\n| Export | MB | Writing, s | `tf.saved_model.load`, s | `LiveModel`, s |")
    print("|---" + "|--:" * 4 + "|")
    for portable in (False, True):
        for quantize in (None, "float16", "int8"):
            path = folder / f"{portable}-{quantize}"
            times = [
                seconds(lambda: ev.serving.export(model, path, portable, quantize)),  # noqa: B023
                seconds(lambda: tf.saved_model.load(path)),  # noqa: B023
                seconds(lambda: ev.serving.LiveModel(path)),  # noqa: B023
            ]
            size = sum(x.stat().st_size for x in path.rglob("*") if x.is_file()) / 1e6
            kind = f"{'Portable' if portable else 'Native'}, {quantize or 'float32'}"
            print(f"| {kind} | {size:.0f} | {' | '.join(f'{x:.1f}' for x in times)} |", flush=True)


def latencies(live, inputs: list, done: threading.Event) -> list[float]:
    times = []
    while not done.is_set():
        times += workloads.step_times(live, inputs, warm_up=0)
    return times


def report_updates(model: keras.Model, work: workloads.Workload, folder: Path) -> None:
    """The saves are written first, so that only the server runs while it is timed."""
    manager = ev.checkpoint.IncrementalManager(
        tf.train.Checkpoint(model=model), folder / "run", None
    )
    manifest, lists = folder / "run/tf_embedvar.manifest", []
    rng = np.random.default_rng(0)
    for save in [manager.save, *[manager.save_delta] * 20, manager.save]:
        for layer, rows in zip(model.get_layer("group").layers, work.rows, strict=True):
            keys = workloads.keys_of(rng.integers(0, rows, rows // 50))
            layer.table.insert(keys, tf.ones([len(keys), work.dim]))
        save()
        lists.append(manifest.read_bytes())
    manifest.write_bytes(lists[0])
    live = ev.serving.LiveModel(folder / "False-None", folder / "run", poll_seconds=None)

    def update(contents: bytes) -> float:
        manifest.write_bytes(contents)
        return seconds(live.refresh)

    inputs = run_ours.make_inputs(work, "list")
    cases = [
        ("No updates", 1, lambda: [time.sleep(3)]),
        ("No updates", 8, lambda: [time.sleep(3)]),
        ("Deltas of 2% of the rows, back to back", 1, lambda: list(map(update, lists[1:-1]))),
        ("A full checkpoint", 1, lambda: [update(lists[-1])]),
    ]
    print(
        "\n| | Threads | Requests a second | Median, ms | 99th percentile | Slowest | Update, s |"
    )
    print("|---" + "|--:" * 6 + "|")
    for label, threads, meanwhile in cases:
        done, start = threading.Event(), time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            asking = [pool.submit(latencies, live, inputs, done) for _ in range(threads)]
            updates = meanwhile()
            done.set()
        times = np.concatenate([one.result() for one in asking])
        cells = " | ".join(f"{x:.2f}" for x in np.percentile(times, [50, 99, 100]))
        each = f"{statistics.median(updates):.2f}" if updates[0] else ""
        rate = len(times) / (time.perf_counter() - start)
        print(f"| {label} | {threads} | {rate:,.0f} | {cells} | {each} |", flush=True)


def report() -> None:
    work = workloads.WORKLOADS["serve"]
    model = make_model(work)
    with tempfile.TemporaryDirectory() as folder:
        report_exports(model, Path(folder))
        report_updates(model, work, Path(folder))


if __name__ == "__main__":
    if sys.argv[1:]:
        workloads.main("serving", measure, forms=("live", "stacked", "loaded", "int8", "portable"))
    else:
        report()
