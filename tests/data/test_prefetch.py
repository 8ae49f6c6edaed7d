import time

import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same_model, click_data, click_model, equal, ones_layer, run_python

import tf_embedvar as ev


def cold_layer(folder):
    layer = ones_layer(1, storage=ev.Storage(100 * 20, folder))
    for ids in np.split(np.arange(1000), 10):
        layer.table.insert(ids, ids[:, None])
    return layer


def test_coming_rows_arrive_before_their_step_and_are_never_stale(tmp_path):
    layer = cold_layer(tmp_path)
    batches = iter(tf.data.Dataset.range(50).batch(10).apply(ev.data.prefetch_rows(layer)))
    next(batches)
    deadline = time.monotonic() + 60
    while layer.table.tier(range(30)).numpy().any():
        assert time.monotonic() < deadline
    layer.table.insert([10], [[-1]])
    equal(layer(next(batches))[:, 0], [-1, *range(11, 20)])


@pytest.mark.parametrize("form", ["dict", "stacked", "ragged"])
def test_groups_and_elements_of_any_structure(form, tmp_path):
    first, second = cold_layer(tmp_path), cold_layer(tmp_path)
    features, x, ids = {
        "dict": ({"a": first, "b": second}, {"a": [1], "b": [2], "other": [0.5]}, None),
        "stacked": ([first, second], [[1, 2]], None),
        "ragged": ([first, second], tf.ragged.constant([[1], [2]]), lambda x, _: [x[:1], x[1:]]),
    }[form]
    x = x if form != "dict" else {name: tf.constant(value) for name, value in x.items()}
    source = tf.data.Dataset.from_tensors((x, 1.0))
    dataset = source.apply(ev.data.prefetch_rows(ev.GroupEmbedding(features), ids))
    assert dataset.element_spec == source.element_spec
    assert len(list(dataset)) == 1
    equal([first.table.tier([1, 2]), second.table.tier([1, 2])], [[0, 1], [1, 0]])


def test_fit_gives_the_same_model(tmp_path):
    with ev.storage_scope(ev.Storage(400, tmp_path)):
        model = click_model(ev.optimizers.Adam(0.1))
    twin = click_model(ev.optimizers.Adam(0.1))
    twin.set_weights(model.get_weights())
    dataset = tf.data.Dataset.from_tensor_slices(click_data(count=400)).batch(4)
    stage = ev.data.prefetch_rows(model.get_layer("items"), lambda x, _: x["history"], batches=4)
    model.fit(dataset.apply(stage), verbose=0)
    twin.fit(dataset, verbose=0)
    assert_same_model(model, twin)


def test_a_running_pipeline_holds_up_neither_a_save_nor_an_exit(tmp_path):
    code = """
        import numpy as np, tensorflow as tf, tf_embedvar as ev
        for cold in ("segments", "rocksdb"):
            layer = ev.EmbeddingVariable(8, storage=ev.Storage(10**5, sys.argv[1], cold=cold))
            layer.table.insert(range(10**5), np.ones((10**5, 8)))
            stage = ev.data.prefetch_rows(layer, batches=10**4)
            batches = iter(tf.data.Dataset.range(10**5).batch(500).repeat().apply(stage))
            next(batches)
            checkpoint = tf.train.Checkpoint(layer=layer, batches=batches)
            checkpoint.read(checkpoint.write(sys.argv[2]))
            assert next(batches)[0] == 500 and layer.table.size() == 10**5
    """
    run_python(code, tmp_path / "ssd", tmp_path / "ckpt")
    assert list((tmp_path / "ssd").iterdir()) == []
