"""Moves buckets from server to server. Nothing may train meanwhile."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tf_embedvar.table import stream
from tf_embedvar.table.layout import Layout, runs_of
from tf_embedvar.table.library import ops
from tf_embedvar.table.resource import Resource
from tf_embedvar.table.shards import Shards, keep

FRAMES_IN_FLIGHT = 4


def _for_all(work: Callable[..., Any], jobs: Iterable[Sequence[Any]]) -> None:
    """Returns once no job is running. After a failure, no more are started."""
    threads = ThreadPoolExecutor(FRAMES_IN_FLIGHT)
    try:
        for future in [threads.submit(work, *job) for job in jobs]:
            future.result()
    finally:
        threads.shutdown(cancel_futures=True)


class Resharding:
    """Until `commit`, the old layout stays whole, and `abort` returns to it."""

    def __init__(self, tables: Sequence[Shards], old: Layout, new: Layout) -> None:
        self._tables, self._old, self._new = tables, old, new
        self._joining = [server for server in new.servers if server not in old.servers]
        self._parts = [dict(zip(old.servers, table.parts, strict=True)) for table in tables]

    def copy(self) -> None:
        """Copies the buckets that change hands. Frames go straight from one server to another."""
        if not self._tables:
            return
        _for_all(self._rename, [[server] for server in self._old.servers])
        _for_all(self._add_part, [(t, x) for t in range(len(self._tables)) for x in self._joining])
        count = len(self._new.servers)
        pairs = self._old.owners.astype(np.int64) * count + self._new.owners
        routes = [
            (run, self._old.servers[run.server // count], self._new.servers[run.server % count])
            for run in runs_of(pairs)
        ]
        moves = [route for route in routes if route[1] != route[2]]
        _for_all(self._move, [(parts, *move) for parts in self._parts for move in moves])
        self._keep(self._new, self._joining)  # which also shows that they are still there

    def commit(self) -> None:
        """Switches the tables over. It calls no server, and so cannot fail."""
        for table, parts in zip(self._tables, self._parts, strict=True):
            table.layout, table.parts = self._new, [parts.pop(x) for x in self._new.servers]

    def clean_up(self) -> None:
        """Erases what has moved from where it was. It may be repeated."""
        staying = [server for server in self._new.servers if server not in self._joining]
        places = [self._new.servers.index(server) for server in staying if self._tables]
        _for_all(keep, [([x.parts[n] for x in self._tables], self._new, n) for n in places])
        for table, parts in zip(self._tables, self._parts, strict=True):
            for part in (part for part in parts.values() if not part.closed):
                table.retire(part)

    def abort(self, is_up: Callable[[str], bool]) -> None:
        for server in self._joining:
            forget = Resource.close if is_up(server) else Resource.abandon
            for part in [parts[server] for parts in self._parts if server in parts]:
                forget(part)
        self._keep(self._old, self._old.servers)

    def _rename(self, server: str) -> None:
        parts = [parts[server] for parts in self._parts]
        for part, handle in zip(
            parts, ops.embed_var_rename([x.handle for x in parts]), strict=True
        ):
            part.handle = handle

    def _add_part(self, table: int, server: str) -> None:
        parts = self._parts[table]
        origin, _ = stream.read_origin(parts[self._old.servers[0]].handle)
        parts[server] = self._tables[table].new_blank_part(server)
        ops.embed_var_take_frames(parts[server].handle, origin)

    @staticmethod
    def _move(parts: dict[str, Resource], run: Any, source: str, target: str) -> None:
        _, start = stream.read_origin(parts[source].handle)
        for frames in stream.read_run(parts[source].handle, start, run, stream.FRAME_BYTES):
            ops.embed_var_take_frames(parts[target].handle, frames)

    def _keep(self, layout: Layout, servers: Sequence[str]) -> None:
        jobs = [([x[s] for x in self._parts], layout, layout.servers.index(s)) for s in servers]
        _for_all(keep, jobs if self._parts else [])


def start_afresh(table: Shards, layout: Layout) -> None:
    """After a server is lost: gives a table new parts, which refuse use until it is restored."""
    for server, part in zip(table.layout.servers, table.parts, strict=True):
        part.close() if server in layout.servers else part.abandon()
    table.parts, table.layout = [table.new_blank_part(x) for x in layout.servers], layout
    for place, part in enumerate(table.parts):
        keep([part], layout, place)
        ops.embed_var_restore_frames(part.handle, stream.read_origin(part.handle)[0], True, False)
