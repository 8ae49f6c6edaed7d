"""Options that take rows away. They run by themselves while a table is trained."""

import dataclasses

from tf_embedvar import arguments

POLICIES = ("lru", "lfu")
_MOST_STEPS = 2**48


@dataclasses.dataclass(frozen=True)
class StepsToLive:
    """Every `every` steps, evicts the ids that none of the last `steps` steps has trained."""

    steps: int
    every: int = 1000

    def __post_init__(self) -> None:
        arguments.check_field(self, "steps", arguments.integer, most=_MOST_STEPS)
        arguments.check_field(self, "every", arguments.integer, most=_MOST_STEPS)

    def numbers(self) -> dict[str, float]:
        return {"steps_to_live": self.steps, "age_every": self.every}


@dataclasses.dataclass(frozen=True)
class L2Threshold:
    """Every `every` steps, evicts the rows for which `0.5 * sum(row**2) < threshold`."""

    threshold: float
    every: int = 1000

    def __post_init__(self) -> None:
        if arguments.check_field(self, "threshold", arguments.float32) < 0:
            arguments.refuse("L2Threshold", "threshold", "0 or more", self.threshold)
        arguments.check_field(self, "every", arguments.integer, most=_MOST_STEPS)

    def numbers(self) -> dict[str, float]:
        return {"l2_threshold": self.threshold, "l2_every": self.every}


@dataclasses.dataclass(frozen=True)
class Capacity:
    """Holds a table to `max_rows` after each step, and its waiting ids to four times that.

    `"lru"` evicts the ids trained longest ago, and `"lfu"` those that occurred least. The ids of
    the last step go last. A step that exceeds the limit evicts down to 97% of it.
    """

    max_rows: int
    policy: str = "lru"

    def __post_init__(self) -> None:
        arguments.check_field(self, "max_rows", arguments.integer, most=2**48)
        arguments.check_field(self, "policy", arguments.one_of, choices=POLICIES)

    def numbers(self) -> dict[str, float]:
        return {"max_rows": self.max_rows, "evict_lfu": self.policy == "lfu"}
