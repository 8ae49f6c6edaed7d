"""The documented rules of a table, in the plainest Python. It trains by SGD with momentum."""

import dataclasses

import numpy as np

import tf_embedvar as ev

RATE = MOMENTUM = np.float32(0.5)


@dataclasses.dataclass
class Entry:
    row: np.ndarray | None = None
    momentum: np.ndarray | float = 0.0
    frequency: int = 0
    version: int = -1


class PlainTable:
    """A Bloom filter is modelled as one without collisions."""

    def __init__(self, initial_rows, admission, rules):
        self.initial_rows, self.admission = initial_rows, admission
        self.rules = {type(rule): rule for rule in rules}
        self.entries, self.cells, self.clock = {}, {}, 0
        self.width = len(next(iter(initial_rows.values())))

    def keys(self, admitted=True):
        return sorted(key for key, e in self.entries.items() if (e.row is not None) == admitted)

    def read(self, key):
        row = self.entries.get(key, Entry()).row
        if row is None and self.admission:
            return np.full(self.width, self.admission.default_value, "float32")
        return self.initial_rows[key] if row is None else row

    def insert(self, keys, rows):
        for key, row in zip(keys, rows, strict=True):
            self.entries.setdefault(key, Entry()).row = row

    def remove(self, keys):
        for key in keys:
            self.entries.pop(key, None)

    def step(self, keys, gradients):
        for key in set(keys):
            self._train(key, sum(keys == key), gradients[keys == key].sum(axis=0))
        self.clock += 1
        lifetime = self.rules.get(ev.StepsToLive)
        if lifetime and self.clock % lifetime.steps == 0:
            self.cells = {key: count // 2 for key, count in self.cells.items()}
        self.evict(lambda rule: self.clock % getattr(rule, "every", 1) == 0)

    def _train(self, key, count, gradient):
        threshold = self.admission.min_count if self.admission else 0
        entry = self.entries.get(key) or Entry(frequency=self.cells.get(key, 0))
        entry.frequency += count
        entry.version = self.clock
        if entry.row is None and entry.frequency >= threshold:
            entry.row = self.initial_rows[key]
        if entry.row is not None:
            entry.momentum = entry.momentum * MOMENTUM - gradient * RATE
            entry.row = entry.row + entry.momentum
        if entry.row is None and isinstance(self.admission, ev.BloomFilter):
            self.cells[key] = entry.frequency
        else:
            self.entries[key] = entry

    def evict(self, is_due=lambda rule: True):
        due = {kind: rule for kind, rule in self.rules.items() if is_due(rule)}
        if rule := due.get(ev.StepsToLive):
            for entry in self.entries.values():
                entry.version = self.clock if entry.version < 0 else entry.version
            self.remove([k for k, e in self.entries.items() if self.clock - e.version > rule.steps])
        if rule := due.get(ev.L2Threshold):
            self.remove([k for k in self.keys() if 0.5 * sum(self.read(k) ** 2) < rule.threshold])
        if rule := due.get(ev.Capacity):
            self._hold(self.keys(), rule.max_rows, rule.policy)
            self._hold(self.keys(admitted=False), 4 * rule.max_rows, rule.policy)

    def _hold(self, keys, limit, policy):
        def rank(key):
            entry = self.entries[key]
            frequency = entry.frequency if policy == "lfu" else 0
            return entry.version == self.clock - 1, frequency, entry.version, key

        if len(keys) > limit:
            self.remove(sorted(keys, key=rank)[: len(keys) - limit + 3 * limit // 100])

    def snapshot(self):
        def counts(keys):
            entries = [self.entries[key] for key in keys]
            return [e.frequency for e in entries], [e.version for e in entries]

        keys, waiting = self.keys(), self.keys(admitted=False)
        values = np.reshape([self.read(key) for key in keys], (-1, self.width))
        momenta = [self.entries[key].momentum + np.zeros(self.width) for key in keys]
        slots = {"momentum": np.reshape(momenta, values.shape)} if self.clock else {}
        return ev.Rows(keys, values, *counts(keys), waiting, *counts(waiting), slots)
