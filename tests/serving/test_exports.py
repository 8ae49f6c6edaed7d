import os
import pickle
import subprocess
import sys
import sysconfig
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click_logs
import click_model
import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import EXTREME_KEYS, close, equal, filled, one_table, run_python, train
from serving_models import (
    RANKER_INPUTS,
    RANKER_SIGNATURE,
    Ranker,
    as_arrays,
    assert_answers,
    served,
    train_on,
    trained_varied_model,
    varied_inputs,
)
from sklearn.metrics import roc_auc_score
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import tf_embedvar as ev

KINDS = pytest.mark.parametrize("portable", [False, True], ids=["native", "portable"])
BOTH_LOADERS = """
    import importlib.util, os, pickle, sys, tensorflow as tf
    assert importlib.util.find_spec("tf_embedvar") is None
    os.chdir(sys.argv[1])
    for library in sys.argv[2:]:
        tf.load_op_library(library)
    inputs = pickle.load(open("inputs", "rb"))
    loaded = tf.saved_model.load("export")
    answer = loaded.signatures["serving_default"](**{n: tf.constant(x) for n, x in inputs.items()})
    answers = [{name: x.numpy() for name, x in answer.items()}]
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        signature = tf.compat.v1.saved_model.load(session, ["serve"], "export").signature_def
        signature = signature["serving_default"]
        feeds = {signature.inputs[name].name: x for name, x in inputs.items()}
        answers.append(session.run({n: x.name for n, x in signature.outputs.items()}, feeds))
    pickle.dump(answers, open("answers", "wb"))
"""


@pytest.fixture(scope="module")
def stock_python(tmp_path_factory):
    """Runs Python in an environment that has all of this one's packages but ours."""
    folder = tmp_path_factory.mktemp("stock")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "embedvar" not in package.name:
            (folder / package.name).symlink_to(package)

    def run(*arguments, check=True):
        command = [sys.executable, "-S", *map(str, arguments)]
        environment = os.environ | {"PYTHONPATH": str(folder)}
        result = subprocess.run(
            command, capture_output=True, text=True, env=environment, cwd=folder
        )
        assert not check or result.returncode == 0, result.stderr[-3000:]
        return result

    return run


@pytest.fixture(scope="module")
def varied():
    keras.utils.set_random_seed(1)
    return trained_varied_model()


def ops_in(folder):
    graph = SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def
    return {
        x.op for nodes in (graph.node, *(f.node_def for f in graph.library.function)) for x in nodes
    }


def size_of_variables(folder):
    return sum(path.stat().st_size for path in folder.glob("variables/*"))


@KINDS
def test_both_loaders_answer_as_the_model_does_without_the_package(
    portable, varied, stock_python, tmp_path
):
    ev.serving.export(varied, tmp_path / "export", portable)
    inputs = varied_inputs(2)  # trained, waiting and unseen keys
    (tmp_path / "inputs").write_bytes(pickle.dumps(as_arrays(inputs)))
    library = [] if portable else [ev.op_library_path()]
    stock_python("-c", textwrap.dedent(BOTH_LOADERS), tmp_path, *library)
    for answer in pickle.loads((tmp_path / "answers").read_bytes()):
        assert_answers(answer, as_arrays(varied(inputs)))
    assert any("EmbedVar" in op for op in ops_in(tmp_path / "export")) != portable

    serve = served(tmp_path / "export")
    for inputs in (varied_inputs(0), varied_inputs(5, count=1), varied_inputs(5, count=0)):
        assert_answers(as_arrays(serve(inputs)), as_arrays(varied(inputs)))


def test_saved_model_cli_runs_a_portable_export_and_refuses_a_native_one(stock_python, tmp_path):
    model, table = one_table()
    table.insert([7], np.ones((1, 8)))
    np.save(tmp_path / "ids.npy", ids := np.array([7, *EXTREME_KEYS]))

    def run(portable):
        ev.serving.export(model, tmp_path / str(portable), portable)
        return stock_python(
            *("-m", "tensorflow.python.tools.saved_model_cli", "run"),
            *("--dir", tmp_path / str(portable), "--outdir", tmp_path, "--tag_set", "serve"),
            *("--signature_def", "serving_default"),
            *("--inputs", f"{model.inputs[0].name}={tmp_path / 'ids.npy'}"),
            check=portable,
        )

    refused = run(portable=False)
    assert refused.returncode != 0 and "Op type not registered 'EmbedVar" in refused.stderr
    run(portable=True)
    equal(np.load(tmp_path / "output_0.npy"), model(ids))


def test_a_portable_export_can_be_frozen_into_one_graph(varied, tmp_path):
    ev.serving.export(varied, tmp_path, portable=True)
    loaded = tf.saved_model.load(tmp_path)
    frozen = convert_variables_to_constants_v2(loaded.signatures["serving_default"])
    inputs = varied_inputs(2)
    answer = frozen(**{name: tf.constant(x) for name, x in as_arrays(inputs).items()})
    answer = dict(zip(sorted(as_arrays(varied(inputs))), tf.nest.flatten(answer), strict=True))
    assert_answers(answer, as_arrays(varied(inputs)))


def test_the_lite_converter_takes_a_portable_export(tmp_path):
    model, table = one_table()
    table.insert([3], np.ones((1, 8)))
    ev.serving.export(model, tmp_path, portable=True)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path))
    converter.target_spec.supported_ops = [
        tf.lite.OpsSet.TFLITE_BUILTINS,
        tf.lite.OpsSet.SELECT_TF_OPS,
    ]
    assert converter.convert()[4:8] == b"TFL3"


def test_a_portable_export_finds_ids_of_any_pattern(tmp_path):
    model, table = one_table(1)
    grid = (np.arange(300)[:, None] << 32 | np.arange(300)).ravel()
    keys = np.unique([*grid, *np.arange(0, 10**9, 3 * 5 * 7 * 11 * 13 * 2), *-np.arange(9000)])
    table.insert(keys[::2], keys[::2, None] % 1000)
    ev.serving.export(model, tmp_path, portable=True)
    equal(served(tmp_path)(keys), model(keys))


@KINDS
@pytest.mark.parametrize("width", [1, 7, 8, 33])
def test_keys_keep_their_rows_and_an_unseen_one_its_vector(portable, width, tmp_path):
    model, table = one_table(width, seed=-5, storage=ev.Storage(100, tmp_path / "ssd"))
    ev.serving.export(model, tmp_path / "empty", portable)
    equal(served(tmp_path / "empty")(EXTREME_KEYS), model(EXTREME_KEYS))

    keys = np.array([*EXTREME_KEYS, *range(100, 150)])
    table.insert(keys, rows := np.arange(55.0 * width).reshape(55, width))
    assert table.stats()["ssd_rows"] > 40
    ev.serving.export(model, tmp_path / "full", portable)
    serve = served(tmp_path / "full")
    equal(serve(keys), rows)
    equal([serve([2**62])[0], serve([0, 2**62])[1]], [table.lookup(2**62)] * 2)


@pytest.mark.parametrize("quantize", ["float16", "int8"])
def test_both_kinds_quantize_alike_and_as_documented(quantize, varied, tmp_path):
    model, table = one_table(32)
    rows = (
        np.random.default_rng(0).normal(size=(20_000, 32))
        * np.geomspace(1e-4, 1e3, 20_000)[:, None]
    )
    rows[0] = 0
    table.insert(ids := np.arange(20_000), rows := rows.astype(np.float32))
    answers = []
    for portable in (False, True):
        ev.serving.export(model, tmp_path / "rows", portable, quantize)
        answer = served(tmp_path / "rows")(ids).numpy()
        if quantize == "float16":
            equal(answer, rows.astype(np.float16))
        else:
            assert (np.abs(answer - rows) <= np.abs(rows).max(1, keepdims=True) / 253).all()
        row_bytes = 8 + 2 * portable + {"float16": 64, "int8": 36}[quantize]
        assert 1 < size_of_variables(tmp_path / "rows") / (20_000 * row_bytes) < 1.08

        ev.serving.export(varied, tmp_path / "varied", portable, quantize)
        answers.append(as_arrays(served(tmp_path / "varied")(varied_inputs(2))))
    assert_answers(*answers)


@KINDS
@pytest.mark.parametrize(("quantize", "value"), [("float16", 1e6), ("int8", np.inf)])
def test_a_value_that_does_not_fit_is_refused(portable, quantize, value, tmp_path):
    model, table = one_table(1)
    table.insert([1], [[value]])
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"'table'.*{quantize} holds"):
        ev.serving.export(model, tmp_path, portable, quantize)
    assert not tf.saved_model.contains_saved_model(tmp_path)


def test_int8_costs_no_quality_on_criteo(data_folder, tmp_path):
    log, held_out = click_logs.read_criteo(data_folder / "criteo_sample.tsv", 10**6).split()
    model = click_model.make_model()
    model.fit(click_model.batches(log), verbose=0)
    inputs = {"counts": held_out.counts, "categories": held_out.categories}
    scores = {}
    for portable, quantize in [(False, None), (False, "float16"), (False, "int8"), (True, "int8")]:
        ev.serving.export(model, tmp_path, portable, quantize)
        with ev.serving.LiveModel(tmp_path) as live:
            scores[portable, quantize] = roc_auc_score(held_out.labels, live(inputs))
        print(portable, quantize, scores[portable, quantize], size_of_variables(tmp_path))
    assert min(scores.values()) >= scores[False, None] - 0.001 > 0.74


@pytest.mark.parametrize("route", ["keras", "archive", "tensorflow", "native", "portable"])
def test_a_subclassed_model_exports_and_trains_on(route, tmp_path):
    # Keras itself finds no stock lookup table in such a model.
    model, optimizer = (
        Ranker(has_vocabulary=route not in ("keras", "archive")),
        ev.optimizers.SGD(0.5),
    )
    train_on(model, optimizer, RANKER_INPUTS)
    serve = tf.function(lambda inputs: model(inputs), input_signature=[RANKER_SIGNATURE])
    if route == "keras":
        model.export(tmp_path, input_signature=[RANKER_SIGNATURE], verbose=False)
    elif route == "archive":
        archive = keras.export.ExportArchive()
        archive.track(model)
        archive.add_endpoint("serve", model.call, [RANKER_SIGNATURE])
        archive.write_out(tmp_path, verbose=False)
    elif route == "tensorflow":
        root = tf.Module()
        root.parts, root.serve = (*model.tables, model.countries, model.dense), serve
        tf.saved_model.save(root, tmp_path)
    else:
        serve.get_concrete_function()  # which caches a trace of `embed` for these very shapes
        ev.serving.export(model, tmp_path, route == "portable", input_signature=[RANKER_SIGNATURE])
    assert any("EmbedVar" in op for op in ops_in(tmp_path)) != (route == "portable")
    close(served(tmp_path)(RANKER_INPUTS), model(RANKER_INPUTS), 1e-6)

    train_on(model, optimizer, RANKER_INPUTS)
    close(serve(RANKER_INPUTS), model(RANKER_INPUTS), 1e-6)
    equal(model.tables[0].table.frequency(RANKER_INPUTS["user"]), [2, 2])


class Plain(keras.Model):
    def __init__(self, convert=lambda ids: ids):
        super().__init__()
        self.convert, self.scale = convert, lambda price: price
        self.users = ev.EmbeddingVariable(4)
        self.items = ev.EmbeddingVariable(4, combiner="sum")

    def call(self, inputs):
        user = self.users(self.convert(inputs["user"][:, 0]))
        return user + self.items(inputs["items"]) * self.scale(inputs["price"])


PLAIN_INPUTS = {
    "user": tf.constant([[2**40], [2**40 + 1]]),
    "items": tf.ragged.constant([["a"], ["b", "c"]]),
    "price": tf.constant([[0.5], [2.0]]),
}


@KINDS
def test_a_subclassed_models_inputs_are_inferred_or_asked_for(portable, tmp_path):
    model = Plain()
    with pytest.raises(ValueError, match=r"has been called.*input_signature"):
        ev.serving.export(model, tmp_path, portable)
    train_on(model, ev.optimizers.SGD(0.5), PLAIN_INPUTS)
    ev.serving.export(model, tmp_path, portable)
    close(served(tmp_path)(PLAIN_INPUTS), model(PLAIN_INPUTS), 1e-6)

    hashing = Plain()
    hashing.scale = lambda price: tf.cast(tf.cast(price, tf.int64) % 9, tf.float32)
    hashing(PLAIN_INPUTS | {"price": PLAIN_INPUTS["user"]})
    with pytest.raises(ValueError, match="may be an integer"):
        ev.serving.export(hashing, tmp_path, portable)

    casting = Plain(lambda ids: tf.cast(ids, tf.int64))  # from floats, that would merge the users
    casting(PLAIN_INPUTS)
    with pytest.raises(ValueError, match="input_signature"):
        ev.serving.export(casting, tmp_path, portable)


def test_tf_saved_model_save_works_on_keras_models_and_never_merges_float_ids(tmp_path):
    functional, table = one_table()
    table.insert([5], np.ones((1, 8)))
    tf.saved_model.save(functional, tmp_path / "functional")
    loaded = tf.saved_model.load(tmp_path / "functional")
    signature = loaded.signatures["serving_default"]
    equal(signature(tf.constant([5, 6], tf.int64))["output_0"], table.lookup([5, 6]))

    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.layer = functional.layers[0]

        def call(self, ids):
            return self.layer(ids)

    subclassed = Subclassed()
    subclassed(np.array([5, 6]))
    tf.saved_model.save(subclassed, tmp_path / "subclassed")
    loaded = tf.saved_model.load(tmp_path / "subclassed")
    signature = loaded.signatures["serving_default"]
    equal(signature(tf.constant([5.0, 6.0]))["output_0"], table.lookup([5, 6]))
    for inexact in (2.0**24, 0.5, np.nan):
        with pytest.raises(tf.errors.InvalidArgumentError, match="input_signature"):
            signature(tf.constant([5.0, inexact]))


def test_a_module_with_a_traced_training_step_saves_and_only_serves(tmp_path):
    root = tf.Module()
    root.layer, root.optimizer = ev.EmbeddingVariable(2), ev.optimizers.SGD(0.5)
    root.step = tf.function(lambda: train(root.layer, root.optimizer, [1]), input_signature=[])
    root.serve = tf.function(lambda: root.layer([1]), input_signature=[])
    root.step()
    tf.saved_model.save(root, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    equal(loaded.serve(), root.serve())
    with pytest.raises(tf.errors.FailedPreconditionError, match="neither counts nor slots"):
        loaded.step()


def test_an_export_whose_rows_were_not_restored_refuses_to_serve(tmp_path):
    root = tf.Module()
    root.layer = ev.EmbeddingVariable(2)
    root.serve = tf.function(lambda: root.layer.table.lookup([1]), input_signature=[])
    tf.saved_model.save(root, tmp_path)
    options = tf.saved_model.LoadOptions(experimental_skip_checkpoint=True)
    loaded = tf.saved_model.load(tmp_path, options=options)
    with pytest.raises(tf.errors.FailedPreconditionError, match="incomplete"):
        loaded.serve()


def test_an_export_has_no_training_state_and_says_so(tmp_path):
    module = tf.Module()
    module.layer = layer = ev.EmbeddingVariable(4, name="table", admission=ev.CounterFilter(2))
    train(layer, ev.optimizers.Adam(), [1, 1, 2])
    module.count = tf.function(lambda: layer.table.frequency([1]), input_signature=[])
    tf.saved_model.save(module, tmp_path)
    (rows,) = ev.checkpoint.read_rows(tmp_path, "table")
    assert (rows.keys.tolist(), rows.slots, len(rows.filtered_keys)) == ([1], {}, 0)
    loaded = tf.saved_model.load(tmp_path)
    with pytest.raises(tf.errors.FailedPreconditionError, match="neither counts nor slots"):
        loaded.count()

    class Counting(keras.layers.Layer):
        def call(self, ids):
            return layer.table.frequency(ids)

    with pytest.raises(ValueError, match="EmbedVarInspect"):
        ev.serving.export(Counting(), tmp_path, input_signature=[tf.TensorSpec([None], tf.int64)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int4"}, "`quantize` must be one of"),
        ({"portable": "int8"}, "`portable` must be one of"),
        ({"input_signature": tf.TensorSpec([None], tf.int64)}, "must be a list"),
    ],
)
def test_bad_arguments_write_nothing(options, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        ev.serving.export(one_table()[0], tmp_path / "export", **options)
    assert not (tmp_path / "export").exists()


@KINDS
def test_threads_get_the_single_thread_answers(portable, varied, tmp_path):
    ev.serving.export(varied, tmp_path, portable)
    serve, inputs = served(tmp_path), [varied_inputs(seed) for seed in range(4)]
    expected = [as_arrays(serve(x)) for x in inputs]
    with ThreadPoolExecutor(4) as threads:
        for answer, alone in zip(threads.map(serve, inputs * 10), expected * 10, strict=True):
            assert_answers(as_arrays(answer), alone, 0)


@KINDS
def test_exporting_takes_one_copy_and_reloading_leaks_none(portable, tmp_path):
    code = """
        import gc, tensorflow as tf, tf_embedvar as ev
        from helpers import filled, peak_beyond, resident_bytes
        from serving_models import served
        path, portable = sys.argv[1], sys.argv[2] == "True"
        ev.serving.export(filled(10, 64), path, portable)
        model = filled(1_000_000, 64)
        print(peak_beyond(lambda: ev.serving.export(model, path, portable)))
        ev.serving.export(filled(200_000, 64), path, portable)
        for reload in range(20):
            assert served(path)([7])[0, 0] == 7
            gc.collect()
            if reload in (4, 19):
                print(resident_bytes())
    """
    peak, early, late = map(int, run_python(code, tmp_path, portable).split())
    assert peak < 1.25 * 1_000_000 * (8 + 64 * 4)
    assert late - early < 200_000 * 64 * 4 * 1.5


@pytest.mark.large
@KINDS
def test_a_table_over_two_gibibytes(portable, tmp_path):
    ev.serving.export(filled(2_200_000, 256), tmp_path, portable)
    assert size_of_variables(tmp_path) > 2**31
    ids = [0, 1_234_567, 2_199_999]
    equal(served(tmp_path)(ids)[:, -1], ids)
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        graph = tf.compat.v1.saved_model.load(session, ["serve"], str(tmp_path))
        (given,), (answer,) = (
            getattr(graph.signature_def["serving_default"], side).values()
            for side in ("inputs", "outputs")
        )
        equal(session.run(answer.name, {given.name: ids})[:, -1], ids)
