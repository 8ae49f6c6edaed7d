"""Bad input gives an error that names the layer and the argument, and changes nothing."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    assert_same_rows,
    click_model,
    equal,
    fit,
    ones_layer,
    run_python,
    tables_of,
    train,
)

import tf_embedvar as ev
from tf_embedvar.table.library import ops

INVALID = (ValueError, TypeError, tf.errors.InvalidArgumentError)


@pytest.fixture
def layer():
    """A trained layer, which must end the test as it began."""
    layer = ones_layer(name="items")
    train(layer, ev.optimizers.Adagrad(), [1, 2])
    rows, stats = layer.table.snapshot(), layer.table.stats()
    yield layer
    assert_same_rows(layer.table, rows)
    assert layer.table.stats()["clock"] == stats["clock"]
    equal(layer([404]), 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"combinor": "sum"}, "Did you mean `combiner`"),
        ({"input_dim": 100}, "no vocabulary"),
        ({"mask_zero": True}, "mask_value=0"),
        ({"combiner": "max"}, "`combiner` must be one of"),
        ({"output_dim": 0}, "`output_dim` must be an integer from 1"),
        ({"output_dim": 2.5}, "`output_dim`"),
        ({"output_dim": 10**9}, "`output_dim`"),
        ({"initializer_rows": 0}, "`initializer_rows`"),
        ({"max_norm": float("nan")}, "`max_norm`"),
        ({"mask_value": 0.5}, "`mask_value`"),
        ({"mask_value": 2**63}, "`mask_value`"),
        ({"seed": "one"}, "`seed`"),
        ({"embeddings_initializer": lambda shape, dtype: tf.zeros(3)}, "`embeddings_initializer`"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=f"Layer 'items'.*{message}"):
        ev.EmbeddingVariable(**{"output_dim": 3, "name": "items", **options})


def pool(layer, ids, weights=None, mask_value=None):
    return ev.GroupEmbedding([ev.Feature(layer, "sum", mask_value)])([ids], weights=[weights])


def dynamic(function, *tensors):
    """Calls with shapes that only the kernel gets to see."""
    signature = [tf.TensorSpec(None, tensor.dtype) for tensor in tensors]
    return tf.function(function, input_signature=signature)(*tensors)


def ragged(splits):
    return tf.RaggedTensor.from_row_splits([1, 2, 3], splits, validate=False)


def sparse(indices, shape=(2, 2)):
    return tf.SparseTensor(indices, [1, 2], shape)


PAIR = tf.constant([[1, 2]])
BAD_CALLS = {
    "`ids` must be integers": [
        lambda layer: layer(np.array([1.0])),
        lambda layer: layer(keras.Input((2,))),
        lambda layer: keras.Sequential([layer])(np.array([[1]])),
        lambda layer: layer.table.remove([1.0]),
        lambda layer: layer.table.frequency([True]),
        lambda layer: ev.embedding_lookup(layer, [1.5]),
    ],
    "need a `combiner`": [
        lambda layer: layer(PAIR, weights=[[1.0, 1.0]]),
        lambda layer: layer(sparse([[0, 0], [1, 0]])),
    ],
    "rank 2 or more": [
        lambda layer: pool(layer, tf.constant([1])),
        lambda layer: dynamic(lambda x: ev.embedding_lookup_sparse(layer, x), tf.constant([1])),
    ],
    "`weights` must have": [
        lambda layer: pool(layer, PAIR, tf.ones([2, 1])),
        lambda layer: pool(layer, ragged([0, 3]), tf.ones([1, 3])),
        lambda layer: pool(layer, ragged([0, 1, 3]), ragged([0, 2, 3])),
        lambda layer: pool(layer, sparse([[0, 0], [0, 1]]), sparse([[0, 0], [1, 1]])),
        lambda layer: dynamic(
            lambda x, w: ev.embedding_lookup_sparse(layer, x, w), PAIR, tf.ones([1, 3])
        ),
    ],
    "`mask_value` must be": [lambda layer: pool(layer, tf.constant([["a"]]), mask_value=0)],
    "row splits": [
        lambda layer, splits=splits: pool(layer, ragged(splits))
        for splits in ([1, 3], [0, 2], [0, 4], [0, 3, 1, 3], [0, -5, 3], [0, 2**62, 3])
    ],
    "tf.sparse.reorder": [lambda layer: pool(layer, sparse([[1, 0], [0, 0]]))],
    "outside": [lambda layer: pool(layer, sparse([[0, 0], [2, 0]]))],
    "at most": [lambda layer: pool(layer, sparse([[0, 0], [1, 0]], [2**40, 1]))],
    "`concat=True` needs": [
        lambda layer: ev.GroupEmbedding([layer], concat=True)([PAIR]),
        lambda layer: ev.GroupEmbedding([layer] * 2, concat=True)([PAIR[0], PAIR[0, :1]]),
    ],
    "`values` must have shape": [
        lambda layer: layer.table.insert([1], [[1.0, 2.0]]),
        lambda layer: dynamic(layer.table.insert, PAIR, tf.ones([2, 3])),
    ],
    "must have width 3": [lambda layer: layer.table.write(ev.Rows([1], [[1.0]]))],
    "does not keep": [
        lambda layer: layer.table.write(ev.Rows([1], [[0] * 3], slots={"velocity": [[0] * 3]}))
    ],
    "frequencies start at 0": [
        lambda layer: layer.table.write(ev.Rows([1, 5], np.zeros((2, 3)), [1, -1])),
        lambda layer: layer.table.write(ev.Rows([1], np.zeros((1, 3)), [1], [2**60])),
    ],
    "stock optimizer": [lambda layer: train(layer, keras.optimizers.Adam(), [1])],
    "`use_ema`": [lambda layer: train(layer, ev.optimizers.Adam(use_ema=True), [1])],
    "stands for a whole table": [
        lambda layer: layer.embeddings.assign_sub(tf.ones(layer.embeddings.shape)),
        lambda layer: layer.set_weights([np.zeros(layer.embeddings.shape)]),
    ],
}


@pytest.mark.parametrize(
    ("message", "call"), [(message, call) for message in BAD_CALLS for call in BAD_CALLS[message]]
)
def test_bad_calls(layer, message, call):
    with pytest.raises(INVALID, match=f"(?s)'items'.*{message}"):
        call(layer)


@pytest.mark.parametrize(
    ("features", "ids"),
    [
        (lambda layer: [layer, layer], [PAIR]),
        (lambda layer: [layer, layer], tf.constant([[1, 2, 3]])),
        (lambda layer: [layer], {"a": PAIR}),
        (lambda layer: {"a": layer}, {"b": PAIR}),
        (lambda layer: {"a": layer}, PAIR),
    ],
)
def test_inputs_must_match_a_groups_features(layer, features, ids):
    with pytest.raises(ValueError, match="'group': `ids` must be"):
        ev.GroupEmbedding(features(layer), name="group")(ids)


@pytest.mark.parametrize(
    "alter",
    [
        tf.convert_to_tensor,
        lambda g: tf.IndexedSlices(g.values + 1e-3, g.indices),
        lambda g: tf.IndexedSlices(tf.cast(tf.cast(g.values, tf.half), tf.float32), g.indices),
        lambda g: tf.IndexedSlices(tf.cast(tf.cast(g.values, tf.bfloat16), tf.float32), g.indices),
        lambda g: tf.IndexedSlices(g.values[:-1], g.indices[:-1]),
        lambda g: tf.IndexedSlices(g.values[:, :3], g.indices),
    ],
)
def test_a_mangled_gradient_changes_no_table_of_the_step(layer, alter):
    other = ones_layer()
    with tf.GradientTape() as tape:
        output = layer([1, 2**50 + 12345]) + other([1])
    variables = other.weights + layer.weights
    sound, gradient = tape.gradient(output, variables)
    with pytest.raises(INVALID, match=r"(?s)'items'.*gradient"):
        ev.optimizers.SGD().apply([sound, alter(gradient)], variables)
    assert other.table.size() == 0


def test_a_lookup_in_a_while_loop_is_refused(layer):
    @tf.function
    def step():
        with tf.GradientTape() as tape:
            output = tf.map_fn(layer, PAIR, fn_output_signature=tf.float32)
        ev.optimizers.SGD().apply(tape.gradient(output, layer.weights), layer.weights)

    with pytest.raises(ValueError, match="before the loop"):
        step()


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: "rmsprop",
        lambda: keras.optimizers.Ftrl(),
        lambda: keras.optimizers.Adam(gradient_accumulation_steps=2),
        lambda: keras.optimizers.SGD(clipnorm=1.0),
        lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()),
    ],
)
def test_fit_with_a_stock_optimizer_names_the_fix_which_then_works(optimizer):
    model = click_model(optimizer())
    with pytest.raises(ValueError, match=r"ev\.optimizers\.Split"):
        fit(model)
    model.compile(ev.optimizers.Adam(), "mse")
    fit(model)
    assert tables_of(model)["users"].stats()["clock"] == 3


def test_a_hand_written_update_of_the_raw_variable_is_noticed():
    layer = ones_layer(name="items")
    with tf.GradientTape() as tape:
        output = layer([1])
    (variable,) = tape.watched_variables()
    variable.assign_sub(0.1 * tf.convert_to_tensor(tape.gradient(output, variable)))
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"'items'.*changed directly"):
        layer([1])


def test_split_refuses_what_it_cannot_train(layer):
    with pytest.raises(TypeError, match="stock optimizer"):
        ev.optimizers.Split("adam", keras.optimizers.Adam())
    with pytest.raises(ValueError, match="no optimizer for layer 'items'"):
        train(layer, ev.optimizers.Split("adam", {"itms": ev.optimizers.SGD()}), [1])
    with pytest.raises(ValueError, match="loss_scale_factor"):
        ev.optimizers.Split("adam", ev.optimizers.SGD(loss_scale_factor=2.0))


def test_random_inputs_straight_to_the_ops_never_crash(layer):
    rng = np.random.default_rng(0)

    def tensor(dtype):
        shape = [(), (0,), (2,), (3,), (2, 2), (2, 1, 3), (2, 3)][rng.integers(7)]
        values = np.sort(rng.choice([0, 0, 1, 2, 3, -1, 2**62], int(np.prod(shape))))
        return tf.constant(values.reshape(shape), dtype)

    accepted = 0
    for _ in range(1500):
        bags, weighted = int(rng.integers(3)), bool(rng.integers(2))
        group = {
            "ids": [tensor(tf.int64)],
            "bags": [tensor(tf.int64) for _ in range(bags)],
            "weights": [tensor(tf.float32)] * weighted,
            "widths": [int(rng.choice([3] * 9 + [0, 4]))],
            "feature_tables": [int(rng.choice([0] * 9 + [-1, 1]))],
            "layouts": [("dense", "ragged", "sparse")[bags]],
            "combiners": [str(rng.choice(["none", "mean"]))],
            "weighted": [weighted],
            "padded": [bool(rng.integers(2))],
            "paddings": [0],
            "max_norms": [0.0],
            "stacked": bool(rng.integers(4) == 0),
            "joined": bool(rng.integers(2)),
        }
        try:
            outputs, rows = ops.embed_var_lookup(
                [*layer.table.shards.handles], [], O=1, R=weighted + 0, **group
            )
            accepted += 1
            group |= {
                "rows": rows,
                "upstream": outputs if rng.integers(2) else [tensor(tf.float32)],
            }
            ops.embed_var_row_gradients(wanted=[0], G=1, **group)
            ops.embed_var_weight_gradients(**group)
        except tf.errors.InvalidArgumentError:
            pass
    assert 50 < accepted < 1000


def test_running_out_of_memory_leaves_every_table_as_it_was():
    run_python("""
        import resource, numpy as np, pytest, tensorflow as tf, tf_embedvar as ev
        from helpers import train
        small, large = ev.EmbeddingVariable(2), ev.EmbeddingVariable(2048, name="large")
        group, optimizer = ev.GroupEmbedding([small, large]), ev.optimizers.Adam()
        def step(n):
            train(group, optimizer, [np.arange(500 * n, 500 * n + 500)] * 2)
        step(0)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 600 * 2**20, resource.RLIM_INFINITY))
        with pytest.raises(tf.errors.ResourceExhaustedError, match="'large': out of memory"):
            for n in range(1, 1000):
                step(n)
        resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
        for layer in (small, large):
            assert (layer.table.size(), layer.table.stats()["clock"]) == (500 * n, n)
        step(n)
        assert large.table.size() == 500 * n + 500
    """)
