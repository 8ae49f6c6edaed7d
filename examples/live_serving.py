"""A trainer and a server in two processes, which share only a folder.

    python examples/live_serving.py train FOLDER &
    python examples/live_serving.py serve FOLDER

Each round of training sees one new item, and items are evicted when they are three rounds old. The
server prints the items that it has a row for, whenever that changes.
"""

import argparse
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tf_embedvar as ev

ROUNDS = 6


def train(folder: Path) -> None:
    items = ev.EmbeddingVariable(
        1, embeddings_initializer="zeros", eviction=ev.StepsToLive(3, every=1), name="items"
    )
    model = keras.Sequential([keras.Input((), dtype="string"), items])
    model.compile(ev.optimizers.SGD(0.5), "mse")
    manager = ev.checkpoint.IncrementalManager(tf.train.Checkpoint(model=model), folder / "updates")
    ev.serving.export(model, folder / "export")
    while not (folder / "ready").exists():
        time.sleep(0.05)
    for number in range(ROUNDS):
        model.train_on_batch(tf.constant([f"item{number}"]), np.ones(1))
        manager.save_delta()
        print(f"{time.time():.2f} trained item{number}", flush=True)
        time.sleep(1)


def serve(folder: Path) -> None:
    while not tf.saved_model.contains_saved_model(folder / "export"):
        time.sleep(0.05)
    names, known = np.array([f"item{number}" for number in range(ROUNDS)]), []
    with ev.serving.LiveModel(folder / "export", updates=folder / "updates") as model:
        (folder / "ready").touch()
        while names[-1] not in known:
            before, known = known, names[model(names).numpy()[:, 0] != 0].tolist()
            if known != before:
                print(f"{time.time():.2f} serving", *known, flush=True)
            time.sleep(0.01)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("role", choices=["train", "serve"])
    parser.add_argument("folder", type=Path, help="a new folder")
    args = parser.parse_args()
    (train if args.role == "train" else serve)(args.folder)
