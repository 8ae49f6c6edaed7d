"""Saves and restores one table of width 16 with one slot, and prints seconds and extra memory.

It runs under our Python or TFRA's. Files go under TMPDIR, and stay in the page cache.
"""

import argparse
import importlib.util
import json
import os
import re
import tempfile
import time
from pathlib import Path

WITH_TFRA = importlib.util.find_spec("tensorflow_recommenders_addons") is not None
os.environ["TF_USE_LEGACY_KERAS"] = str(int(WITH_TFRA))

import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402
import workloads  # noqa: E402

WIDTH = 16


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def report(label: str, work) -> None:
    before = megabytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    start = time.perf_counter()
    work()
    seconds = round(time.perf_counter() - start, 3)
    extra = round(megabytes("VmHWM") - max(before, megabytes("VmRSS")))
    print(json.dumps({"what": label, "seconds": seconds, "extra_mb": extra}), flush=True)


def round_trip(label: str, tables: list, save, restore) -> None:
    """Restores into the same tables, once they have been cleared."""
    sizes = [int(table.size()) for table in tables]
    report(f"{label} save", save)
    for table in tables:
        table.clear()
    report(f"{label} restore", restore)
    assert [int(table.size()) for table in tables] == sizes


def by_checkpoint(saved, path: str) -> tuple:
    checkpoint = tf.train.Checkpoint(saved=saved)
    return lambda: checkpoint.write(path), lambda: checkpoint.read(path)


def run_tfra(rows: int, folder: str) -> None:
    from tensorflow_recommenders_addons import dynamic_embedding as de

    tables = [de.Variable(dim=WIDTH, name=name, init_size=rows) for name in ("rows", "slot")]
    for keys in workloads.fill_chunks(rows):
        for table in tables:
            table.upsert(keys, tf.fill([len(keys), WIDTH], 0.1))
    round_trip("TFRA", tables, *by_checkpoint(tables, f"{folder}/ckpt"))


def run_ours(rows: int, folder: str) -> None:
    import keras

    import tf_embedvar as ev

    def make(storage=None):
        layer = ev.EmbeddingVariable(WIDTH, storage=storage)
        return keras.Sequential([keras.Input((), dtype="int64"), layer])

    def fill(model, count):
        for keys in workloads.fill_chunks(count):
            values = np.full([len(keys), WIDTH], 0.1, "float32")
            model.layers[0].table.write(ev.Rows(keys, values, slots={"accumulator": values}))
        return model

    def write_plainly():
        with open(f"{folder}/plain", "wb") as file:
            for _ in range(rows // 25_000):
                file.write(block)

    model, block = fill(make(), rows), os.urandom(25_000 * (2 * WIDTH * 4 + 24))
    report("plain write", write_plainly)
    tables, weights = [model.layers[0].table], f"{folder}/a.weights.h5"
    round_trip("Checkpoint", tables, *by_checkpoint(model, f"{folder}/ckpt"))
    round_trip(
        ".weights.h5",
        tables,
        lambda: model.save_weights(weights),
        lambda: model.load_weights(weights),
    )

    manager = ev.checkpoint.IncrementalManager(tf.train.Checkpoint(model), f"{folder}/deltas")
    manager.save()
    for changed in (1000, 100_000):
        fill(model, changed)
        report(f"delta of {changed} rows", manager.save_delta)
    storage = ev.Storage(rows * 2 * WIDTH * 4 // 10, f"{folder}/ssd")
    tables[0].close()
    model = fill(make(storage), rows)
    round_trip("SSD tier", [model.layers[0].table], *by_checkpoint(model, f"{folder}/tiered"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    with tempfile.TemporaryDirectory() as scratch:
        (run_tfra if WITH_TFRA else run_ours)(parser.parse_args().rows, scratch)
