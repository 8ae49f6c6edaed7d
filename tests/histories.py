"""Seeded histories of a table, and the combinations of options to run them under."""

import itertools

import numpy as np
from helpers import EXTREME_KEYS, train

import tf_embedvar as ev

WIDTH = 5
POOL = np.concatenate([EXTREME_KEYS, np.arange(1, 600) << 20])
ADMISSIONS = [None, ev.CounterFilter(3, 0.25), ev.BloomFilter(3, 10**4, 1e-9, -1.0)]
EVICTIONS = [
    [],
    [ev.StepsToLive(4, every=3)],
    [ev.L2Threshold(1.7, every=2)],
    [ev.Capacity(40)],
    [ev.Capacity(34, "lfu"), ev.StepsToLive(9, every=5), ev.L2Threshold(0.7, every=4)],
]
OPTIONS = list(itertools.product(ADMISSIONS, EVICTIONS))


def history(seed, rounds):
    """Yields an action, its keys, and a row of small integers for each, whose sums are exact."""
    rng = np.random.default_rng(seed)
    actions = ["step"] * 16 + ["insert", "remove", "evict", "lookup"] * 2 + ["restore"]
    for _ in range(rounds):
        count = rng.choice([0, 3, 30, 30, 400])
        keys = POOL[(len(POOL) * rng.random(count) ** 2).astype(int)]
        yield rng.choice(actions), keys, rng.integers(-2, 3, (count, WIDTH)).astype("float32")


def act(layer, optimizer, action, keys, rows):
    if action == "step":
        train(layer, optimizer, keys, rows)
    elif action == "insert":
        layer.table.insert(keys, rows)
    elif action == "remove":
        layer.table.remove(keys)
    elif action == "evict":
        layer.table.evict()
    elif action == "restore":
        layer.set_weights(layer.get_weights())
