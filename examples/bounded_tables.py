"""Plots what admission and eviction do to a table's size and to a model's quality.

A model learns to tell a customer's purchase from that of another item that sold around then. It
takes the purchases in time order, and is scored on each stretch before it trains on it.
"""

import argparse
import csv
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from matplotlib.figure import Figure

import tf_embedvar as ev

BATCH, STRETCHES = 512, 16
FEATURES = ("customer", "item", "pair")
ADMISSION, EVICTION = (
    {"admission": ev.CounterFilter(3)},
    {"eviction": ev.StepsToLive(400, every=50)},
)
SETTINGS = {
    "unbounded": {},
    "CounterFilter(3)": ADMISSION,
    "StepsToLive(400)": EVICTION,
    "both": ADMISSION | EVICTION,
    "Capacity(50_000, 'lfu')": {"eviction": ev.Capacity(50_000, "lfu")},
}


def read_purchases(path: Path) -> pd.DataFrame:
    """Returns the customer and item of each purchase that has both."""
    table = pd.read_csv(path, sep=None, engine="python", dtype=str, encoding="utf-8-sig")
    table.columns = table.columns.str.lower().str.replace(r"[ _]", "", regex=True)
    if not {"customerid", "stockcode"} <= set(table.columns):
        raise ValueError(
            f"its first line must name CustomerID and StockCode: {list(table.columns)}"
        )
    purchases = table[["customerid", "stockcode"]].dropna()
    if len(purchases) < 10 * STRETCHES:
        raise ValueError(f"it needs at least {10 * STRETCHES} purchases, and has {len(purchases)}.")
    return purchases


def make_examples(purchases: pd.DataFrame) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Follows each purchase with a made-up one, of an item that someone bought around then."""
    customers, items = purchases.to_numpy(object).T
    nearby = np.arange(len(items)) + np.random.default_rng(0).integers(-5000, 5000, len(items))
    items = np.stack([items, items[nearby % len(items)]], axis=1).ravel()
    labels, customers = np.tile(np.float32([1, 0]), len(customers)), np.repeat(customers, 2)
    return {"customer": customers, "item": items, "pair": customers + "/" + items}, labels


def follow(options: dict, ids: dict[str, np.ndarray], labels: np.ndarray) -> pd.DataFrame:
    keras.utils.set_random_seed(0)
    inputs = {name: keras.Input((), dtype="string", name=name) for name in FEATURES}
    layers = {name: ev.EmbeddingVariable(16, **options) for name in FEATURES}
    vectors = ev.GroupEmbedding(layers)(inputs)
    taste = keras.ops.sum(vectors["customer"] * vectors["item"], axis=1, keepdims=True)
    model = keras.Model(inputs, keras.ops.sigmoid(taste + keras.layers.Dense(1)(vectors["pair"])))
    optimizer = ev.optimizers.Adagrad(0.1, initial_accumulator_value=1e-6)
    model.compile(optimizer, "binary_crossentropy", metrics=[keras.metrics.AUC(name="auc")])

    records = []
    for rows in np.array_split(np.arange(len(labels)), STRETCHES):
        stretch = ({name: column[rows] for name, column in ids.items()}, labels[rows])
        batches = tf.data.Dataset.from_tensor_slices(stretch).batch(BATCH)
        auc = model.evaluate(batches, verbose=0, return_dict=True)["auc"]
        model.fit(batches, shuffle=False, verbose=0)
        stats = pd.DataFrame(layer.table.stats() for layer in layers.values()).sum()
        records.append((rows[-1] // 2, stats["rows"], stats["bytes"] / 1e6, auc))
    columns = ["Purchases", "Rows", "Memory (MB)", "AUC before training on it"]
    return pd.DataFrame(records, columns=columns).set_index("Purchases")


def plot(runs: dict[str, pd.DataFrame], path: Path) -> None:
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    for axes, measure in zip(figure.subplots(1, 3), runs["unbounded"], strict=True):
        for label, run in runs.items():
            axes.plot(run.index / 1000, run[measure], label=label)
        axes.set(title=measure, xlabel="Thousands of purchases")
    figure.axes[0].legend()
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("purchases", type=Path, help="UCI Online Retail as CSV, in time order")
    parser.add_argument("--plot", type=Path, default=Path("bounded_tables.png"))
    args = parser.parse_args()
    try:
        examples = make_examples(read_purchases(args.purchases))
    except (OSError, EOFError, ValueError, csv.Error) as error:
        parser.error(f"{args.purchases}: {error}")
    runs = {label: follow(options, *examples) for label, options in SETTINGS.items()}
    for label, run in runs.items():
        (rows, megabytes, _), auc = run.iloc[-1], run.iloc[STRETCHES // 2 :, 2].mean()
        print(f"{label}: {rows:,.0f} rows, {megabytes:.1f} MB, AUC {auc:.4f} on the second half")
    plot(runs, args.plot)


if __name__ == "__main__":
    main()
