"""One day of a model that lives for months: restore yesterday, train on today, evict, save."""

import argparse
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tf_embedvar as ev

EXAMPLES_A_DAY, BATCH = 20_000, 500
DAYS_TO_LIVE = 3


def clicks_of(day: int) -> tuple[tf.Tensor, np.ndarray]:
    """An item is on sale for two days, and every third one is popular."""
    rng = np.random.default_rng(day)
    items = rng.integers(1000 * day, 1000 * (day + 2), EXAMPLES_A_DAY)
    clicked = rng.random(EXAMPLES_A_DAY) < np.where(items % 3 == 0, 0.6, 0.1)
    return tf.constant([f"item-{item}" for item in items]), clicked.astype("float32")


def run_day(folder: Path) -> dict[str, int]:
    items = ev.EmbeddingVariable(
        8,
        name="items",
        admission=ev.CounterFilter(2),
        eviction=ev.StepsToLive(DAYS_TO_LIVE * EXAMPLES_A_DAY // BATCH),
    )
    head = keras.layers.Dense(1, activation="sigmoid")
    model = keras.Sequential([keras.Input((), dtype="string"), items, head])
    model.compile(ev.optimizers.Adam(0.02), "binary_crossentropy")
    day = tf.Variable(0)
    manager = ev.checkpoint.IncrementalManager(tf.train.Checkpoint(model=model, day=day), folder)

    manager.restore()
    model.fit(*clicks_of(int(day)), batch_size=BATCH, shuffle=False, verbose=0)
    evicted = int(items.table.evict())
    day.assign_add(1)
    path = manager.save() if manager.chain_length >= 7 else manager.save_delta()
    print(f"Day {int(day)}: {int(items.table.size()):,} rows, {evicted:,} evicted. Saved {path}")
    return items.table.stats()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the checkpoints; each run adds a day")
    run_day(parser.parse_args().folder)
