"""All of one table's options: checked together, put in a config, and given to the ops."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tf_embedvar import arguments
from tf_embedvar.table.admission import BloomFilter, CounterFilter
from tf_embedvar.table.eviction import Capacity, L2Threshold, StepsToLive
from tf_embedvar.table.storage import Storage, scoped_storage

Admission = CounterFilter | BloomFilter
Eviction = StepsToLive | L2Threshold | Capacity

ROW_TYPES = ("float32", "float16", "bfloat16", "int8")  # the last only for lookups
_FILTERS, _RULES = (CounterFilter, BloomFilter), (StepsToLive, L2Threshold, Capacity)


@dataclasses.dataclass(frozen=True)
class Options:
    admission: Admission | None = None
    eviction: Eviction | Sequence[Eviction] | None = None
    storage: Storage = dataclasses.field(default_factory=Storage)
    row_dtype: str = "float32"
    lookups_only: bool = False

    @classmethod
    def checked(
        cls, owner: str, admission: Any, eviction: Any, storage: Any, row_dtype: Any
    ) -> "Options":
        options = cls(
            arguments.instance(owner, "admission", admission, *_FILTERS),
            tuple(eviction) if isinstance(eviction, list) else eviction,
            arguments.instance(owner, "storage", storage, Storage) or scoped_storage(),
            arguments.one_of(owner, "row_dtype", _dtype_name(row_dtype), ROW_TYPES[:-1]),
        )
        kinds = {type(arguments.instance(owner, "eviction", x, *_RULES)) for x in options.rules}
        if len(kinds) < len(options.rules):
            arguments.refuse(owner, "eviction", "a list with each kind at most once", eviction)
        if options.storage.hbm_bytes:
            raise NotImplementedError(
                f"{owner}: `hbm_bytes` needs a GPU and a build with the GPU tier, which this one "
                "lacks. Leave it out to keep the rows in host memory."
            )
        return options

    @property
    def rules(self) -> list[Any]:
        given = self.eviction if isinstance(self.eviction, tuple) else [self.eviction]
        return [rule for rule in given if rule is not None]

    @property
    def row_type(self) -> int:
        return ROW_TYPES.index(self.row_dtype)

    def for_lookups(self, quantize: str | None = None) -> "Options":
        """Returns what a copy that is never trained needs to give the same answers."""
        admission = self.admission and CounterFilter(1, self.admission.default_value)
        return Options(admission, row_dtype=quantize or self.row_dtype, lookups_only=True)

    def numbers(self) -> dict[str, float]:
        """Returns the settings by the names that custom_ops/core/options.cc reads."""
        numbers: dict[str, float] = {"row_type": self.row_type, "lookups_only": self.lookups_only}
        for option in filter(None, [self.admission, *self.rules, self.storage]):
            numbers |= option.numbers()
        return numbers

    def get_config(self) -> dict[str, Any]:
        return {
            "admission": _to_config(self.admission),
            "eviction": _to_config(self.eviction),
            "row_dtype": self.row_dtype,
        }


def revived(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a layer's config with its options as objects."""
    return config | {name: _from_config(config.get(name)) for name in ("admission", "eviction")}


def _dtype_name(dtype: Any) -> Any:
    return getattr(dtype, "name", None) or getattr(dtype, "__name__", dtype)


def _to_config(option: Any) -> Any:
    if isinstance(option, tuple):
        return [_to_config(one) for one in option]
    return option and {"kind": type(option).__name__, **dataclasses.asdict(option)}


def _from_config(config: Any) -> Any:
    if isinstance(config, list | tuple):
        return [_from_config(one) for one in config]
    if not isinstance(config, dict):
        return config
    kinds, fields = {kind.__name__: kind for kind in _FILTERS + _RULES}, dict(config)
    return kinds[arguments.one_of("Config", "kind", fields.pop("kind"), list(kinds))](**fields)
