"""Where a table keeps its rows. That belongs to the machine, so no saved file records it."""

import contextlib
import contextvars
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from tf_embedvar import arguments
from tf_embedvar.table.eviction import POLICIES

_MOST_BYTES = 2**60


def _folder(owner: str, argument: str, value: Any) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path or "://" in path or "\0" in path:
        arguments.refuse(owner, argument, "the path of a local folder", value)
    return os.path.abspath(os.path.expanduser(path))


def _bytes(owner: str, argument: str, value: Any) -> int:
    whole = int(value) if isinstance(value, float) and value.is_integer() else value  # 8e9
    return arguments.integer(owner, argument, whole, most=_MOST_BYTES)


@dataclasses.dataclass(frozen=True)
class Storage:
    """Lets a table be larger than memory. It changes no result.

    Args:
        dram_bytes: The memory for one table's rows and slots. The index takes up to 40 bytes a key
            beyond it.
        ssd_path: A local folder for the other rows, which tables and processes may share. Its
            files last only as long as their table: save a checkpoint to keep the rows.
        hbm_bytes: GPU memory. This build has no GPU tier, and making such a table raises.
        policy: Which rows leave memory first: `"lfu"` the rarest, `"lru"` those unused longest.
        cold: `"segments"`, which are append-only files, or `"rocksdb"`.
        mmap_path: A local folder, such as one on persistent memory, in which the rows that are in
            memory are mapped from files.
    """

    dram_bytes: int | None = None
    ssd_path: str | os.PathLike[str] | None = None
    hbm_bytes: int | None = None
    policy: str = "lfu"
    cold: str = "segments"
    mmap_path: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        checks = {
            "dram_bytes": _bytes,
            "hbm_bytes": _bytes,
            "ssd_path": _folder,
            "mmap_path": _folder,
        }
        for name, check in checks.items():
            if getattr(self, name) is not None:
                arguments.check_field(self, name, check)
        arguments.check_field(self, "policy", arguments.one_of, choices=POLICIES)
        arguments.check_field(self, "cold", arguments.one_of, choices=("segments", "rocksdb"))
        if self.ssd_path is None and (self.dram_bytes or self.cold != "segments"):
            needy = "dram_bytes" if self.dram_bytes else "cold"
            raise ValueError(f"Storage: `{needy}` needs `ssd_path`, a folder for the cold rows.")
        if self.ssd_path is not None and self.dram_bytes is None:
            raise ValueError("Storage: `ssd_path` needs `dram_bytes`, or no row would go there.")

    def numbers(self) -> dict[str, float]:
        return {
            "dram_bytes": self.dram_bytes or 0,
            "cache_lfu": self.policy == "lfu",
            "rocksdb": self.cold == "rocksdb",
        }


_scoped: contextvars.ContextVar[Storage | None] = contextvars.ContextVar("storage", default=None)


@contextlib.contextmanager
def storage_scope(storage: Storage | None) -> Iterator[None]:
    """Gives this storage to each table that is made or loaded inside it with none of its own."""
    token = _scoped.set(arguments.instance("storage_scope", "storage", storage, Storage))
    try:
        yield
    finally:
        _scoped.reset(token)


def scoped_storage() -> Storage:
    return _scoped.get() or Storage()
