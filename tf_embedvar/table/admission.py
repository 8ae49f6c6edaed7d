"""Options that make an id wait for its row."""

import dataclasses
import math

import numpy as np

from tf_embedvar import arguments

MOST_COUNT = 2**32 - 1
_MOST_EXPECTED_KEYS = 10**10
# As in custom_ops/core/bloom.h.
_BUCKETS, _BLOCK_CELLS, _CELLS_PER_PROBE = 4096, 64, 6


def _check_shared(option: "CounterFilter | BloomFilter") -> None:
    arguments.check_field(option, "min_count", arguments.integer, most=MOST_COUNT)
    arguments.check_field(option, "default_value", arguments.float32)


@dataclasses.dataclass(frozen=True)
class CounterFilter:
    """An id gets a row in the step that brings its `min_count`-th occurrence.

    Until then it costs only its count, reads `default_value`, and its gradient is dropped.
    """

    min_count: int
    default_value: float = 0.0

    def __post_init__(self) -> None:
        _check_shared(self)

    def numbers(self) -> dict[str, float]:
        return dataclasses.asdict(self)


@dataclasses.dataclass(frozen=True)
class BloomFilter:
    """Like `CounterFilter`, but it counts in a fixed memory, and may admit an id too early.

    Args:
        min_count: The occurrences that earn a row.
        expected_keys: How many distinct ids it must count. With `StepsToLive`, in a lifetime.
        false_positive_rate: The share of new ids that seem to have occurred, by that many.
        default_value: What an id without a row reads.
    """

    min_count: int
    expected_keys: int
    false_positive_rate: float = 0.01
    default_value: float = 0.0

    def __post_init__(self) -> None:
        _check_shared(self)
        arguments.check_field(self, "expected_keys", arguments.integer, most=_MOST_EXPECTED_KEYS)
        arguments.check_field(self, "false_positive_rate", arguments.number, above=0, below=1)

    def numbers(self) -> dict[str, float]:
        probes = max(1, round(-math.log2(self.false_positive_rate) / _CELLS_PER_PROBE))
        load = _highest_load(self.false_positive_rate ** (1 / probes))
        return {
            "min_count": self.min_count,
            "default_value": self.default_value,
            "bloom_probes": probes,
            "bloom_blocks": math.ceil(self.expected_keys * probes / load / _BUCKETS),
        }


def _highest_load(rate: float) -> float:
    """Returns the mean keys in a block at which a probe finds all its cells raised at `rate`."""
    loads, keys = np.geomspace(0.5, 30, 200)[:, None], np.arange(1, 200)
    poisson = np.exp(-loads) * np.cumprod(loads / keys, axis=1)
    raised = 1 - (1 - 1 / _BLOCK_CELLS) ** (_CELLS_PER_PROBE * keys)
    rates = poisson @ raised**_CELLS_PER_PROBE
    return float(loads[1.2 * rates <= rate].max())  # blocks fill less evenly than their mean says
