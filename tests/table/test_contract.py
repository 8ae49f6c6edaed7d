"""Every option with every other, on every storage, against a plain model and against memory."""

import numpy as np
import pytest
from helpers import STORAGES, assert_same_rows, equal
from histories import OPTIONS, POOL, WIDTH, act, history
from plain_table import MOMENTUM, RATE, PlainTable

import tf_embedvar as ev


@pytest.mark.parametrize("storage", STORAGES)
def test_a_table_equals_the_plain_model(storage, tmp_path):
    initial_rows = dict(zip(POOL, ev.EmbeddingVariable(WIDTH, seed=1)(POOL).numpy(), strict=True))
    for number, (admission, rules) in enumerate(OPTIONS):
        layer = ev.EmbeddingVariable(
            WIDTH, seed=1, admission=admission, eviction=rules, storage=STORAGES[storage](tmp_path)
        )
        optimizer = ev.optimizers.SGD(float(RATE), float(MOMENTUM))
        plain = PlainTable(initial_rows, admission, rules)
        for action, keys, rows in history([number, len(storage)], 50):
            act(layer, optimizer, action, keys, rows)
            given = {"step": (keys, rows), "insert": (keys, rows), "remove": (keys,), "evict": ()}
            if action in given:
                getattr(plain, action)(*given[action])
            expected = np.reshape([plain.read(key) for key in keys], rows.shape)
            equal(layer.table.lookup(keys), expected)
            assert_same_rows(layer.table, plain.snapshot())
            assert layer.table.stats()["dram_bytes"] <= (layer.storage.dram_bytes or np.inf)
        layer.table.close()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", sorted(set(ev.optimizers.__all__) - {"Split"}))
def test_storage_changes_no_bit_under_any_optimizer_or_row_type(name, tmp_path):
    seed = sum(name.encode())
    for number, row_dtype in enumerate(["float32", "float16", "bfloat16"]):
        admission, rules = OPTIONS[(seed + 7 * number) % len(OPTIONS)]
        options = {"seed": 1, "admission": admission, "eviction": rules, "row_dtype": row_dtype}
        tables = []
        for make_storage in STORAGES.values():
            layer = ev.EmbeddingVariable(WIDTH, storage=make_storage(tmp_path), **options)
            # Rows on disk outlive one optimizer's slots and then another's.
            for phase, kind in enumerate([name, "RowWiseAdagrad", "Adam"]):
                optimizer = getattr(ev.optimizers, kind)(0.3)
                for event in history([seed, number, phase], [12, 3, 3][phase]):
                    act(layer, optimizer, *event)
            tables.append(layer.table)
        for table in tables[1:]:
            assert_same_rows(table, tables[0])
