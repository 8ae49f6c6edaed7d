"""Models that use every kind of lookup, for exports."""

import keras
import numpy as np
import tensorflow as tf
from helpers import EXTREME_KEYS, close

import tf_embedvar as ev


def varied_model():
    """Its outputs are the vectors themselves, so that no error is averaged away."""
    inputs = {
        "user": keras.Input((), dtype="int64"),
        "small": keras.Input((2, 3), dtype="int32"),
        "item": keras.Input((), dtype="string"),
        "history": keras.Input((None,), dtype="string", ragged=True),
        "tags": keras.Input((None,), dtype="int64", sparse=True),
        "bags": keras.Input((3, 4), dtype="int64"),
        "weights": keras.Input((3, 4)),
    }
    users = ev.EmbeddingVariable(8, name="users", admission=ev.CounterFilter(3, 0.5))
    items = ev.EmbeddingVariable(5, name="items", max_norm=0.08)
    tags = ev.EmbeddingVariable(8, name="tags", initializer_rows=7, combiner="sqrtn")
    halves = ev.EmbeddingVariable(19, name="halves", row_dtype="float16", mask_value=0)
    stacked = [
        ev.Feature(ev.EmbeddingVariable(3, name=name), name, mask_value=-1)
        for name in ("sum", "mean", "sqrtn")
    ]
    group = ev.GroupEmbedding(
        {"user": users, "item": items, "history": ev.Feature(items, "mean", ""), "tags": tags},
        concat=True,
    )
    joined = group({name: inputs[name] for name in ("user", "item", "history", "tags")})
    outputs = {
        "joined": joined,
        "score": keras.layers.Dense(1)(keras.layers.Dropout(0.5)(joined)),
        "steps": items(inputs["history"]),
        "masked": halves(inputs["small"]),
        "stacked": ev.GroupEmbedding(stacked)(inputs["bags"], weights=inputs["weights"]),
    }
    return keras.Model(inputs, outputs)


def varied_inputs(seed, count=24):
    rng = np.random.default_rng(seed)
    keys = np.array([*EXTREME_KEYS, *range(3 * seed, 3 * seed + 12)])
    names = np.array(["", "héllo", *(f"item{i}" for i in range(seed, seed + 6))])
    lengths = rng.integers(0, 4, (2, count))
    weights = rng.choice([0, 0.5, 2], (count, 3, 4))
    return {
        "user": tf.constant(rng.choice(keys, count)),
        "small": tf.constant(rng.integers(-2, 3 + seed, (count, 2, 3)), tf.int32),
        "item": tf.constant(rng.choice(names, count), tf.string),
        "history": tf.RaggedTensor.from_row_lengths(
            tf.constant(rng.choice(names, lengths[0].sum()), tf.string), lengths[0]
        ),
        "tags": tf.RaggedTensor.from_row_lengths(
            rng.choice(keys, lengths[1].sum()), lengths[1]
        ).to_sparse(),
        "bags": tf.constant(rng.choice(keys, (count, 3, 4))),
        "weights": tf.constant(weights, tf.float32),
    }


def as_arrays(tensors):
    """The named dense tensors of a signature, as docs/serving.md describes them."""
    arrays = {}
    for name, x in tensors.items():
        if isinstance(x, tf.RaggedTensor):
            arrays |= {f"{name}_values": x.values, f"{name}_row_lengths": x.row_lengths()}
        elif isinstance(x, tf.SparseTensor):
            arrays |= {f"{name}_{n}": getattr(x, n) for n in ("indices", "values", "dense_shape")}
        else:
            arrays[name] = x
    return {name: x.numpy() for name, x in arrays.items()}


def assert_answers(actual, expected, tolerance=1e-6):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert actual[name].shape == expected[name].shape
        close(actual[name], expected[name], tolerance)


def served(path):
    """Returns the `serve` of an export, in a closure that keeps the export alive."""
    loaded = tf.saved_model.load(path)
    return lambda *inputs: loaded.serve(*inputs)


def train_on(model, optimizer, inputs):
    with tf.GradientTape() as tape:
        outputs = tf.nest.flatten(model(inputs), expand_composites=True)
        loss = tf.add_n([tf.reduce_sum(tf.sin(x + 1)) for x in outputs if x.dtype.is_floating])
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)


def trained_varied_model():
    model = varied_model()
    train_on(model, ev.optimizers.Adam(0.03), varied_inputs(0))
    return model


class Ranker(keras.Model):
    """Subclassed, with layers in a list, a function of its own and a stock lookup table."""

    def __init__(self, has_vocabulary=True):
        super().__init__()
        self.tables = [ev.EmbeddingVariable(4), ev.EmbeddingVariable(4, combiner="mean")]
        self.countries = (
            keras.layers.StringLookup(vocabulary=["fr", "jp"], output_mode="one_hot")
            if has_vocabulary
            else ev.EmbeddingVariable(3)
        )
        self.dense = keras.layers.Dense(1)

    @tf.function
    def embed(self, user, history):
        return ev.embedding_lookup(self.tables[0], user) + self.tables[1](history)

    def call(self, inputs):
        vectors = self.embed(inputs["user"], inputs["history"])
        country = tf.cast(self.countries(inputs["country"]), tf.float32)
        return self.dense(tf.concat([vectors, country], axis=1))


RANKER_SIGNATURE = {
    "user": tf.TensorSpec([None], tf.int64),
    "history": tf.TensorSpec([None, 2], tf.string),
    "country": tf.TensorSpec([None], tf.string),
}
RANKER_INPUTS = {
    "user": tf.constant([2**40, 2**40 + 1]),
    "history": tf.constant([["a", "b"], ["b", "c"]]),
    "country": tf.constant(["jp", "br"]),
}
