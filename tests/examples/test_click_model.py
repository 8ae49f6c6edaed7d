import gzip
import re
import subprocess
import sys

import click_logs
import click_model
import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import ROOT
from sklearn.metrics import roc_auc_score

ROWS = [
    ["1", "", "-1", "7", *["0"] * 10, "", *["68fd1e64"] * 25],
    ["0", *["2"] * 13, *["00001e10"] * 26],
]
HEADER = ["Label", *(f"I{i}" for i in range(13)), *(f"C{i}" for i in range(26))]


def text_of(rows, separator="\t", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def test_the_demo_learns_from_its_generated_log():
    command = [sys.executable, ROOT / "examples/click_model.py", "--examples", "30000"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert float(re.search(r"AUC on 6,000 more: (\S+)", output)[1]) > 0.7


def test_criteo_quality_matches_stock_embeddings_with_a_perfect_vocabulary(data_folder):
    train, held_out = click_logs.read_criteo(data_folder / "criteo_sample.tsv", 10**6).split()
    model = click_model.make_model()

    both = [np.concatenate([getattr(train, n), getattr(held_out, n)]) for n in model.input]
    tables = [t for name in model.input for t in model.get_layer(f"{name}_group").layers]
    ids, vectors, numbers = keras.Input((len(tables),), dtype="int64"), [], []
    for column, layer in zip([c for array in both for c in array.T], tables, strict=True):
        vocabulary, numbered = np.unique(column, return_inverse=True)
        start = layer.table.lookup(vocabulary).numpy()
        embedding = keras.layers.Embedding(*start.shape, weights=[start])
        vectors.append(embedding(ids[:, len(numbers), None]))
        numbers.append(numbered)
    stock = keras.Model(ids, click_model.predict_click(vectors))
    for ours, theirs in zip(
        model.weights[len(tables) :], stock.weights[len(tables) :], strict=True
    ):
        theirs.assign(ours)
    optimizer = keras.optimizers.Adagrad(click_model.LEARNING_RATE, 1e-4)
    stock.compile(optimizer, "binary_crossentropy")

    numbers = np.stack(numbers, axis=1)
    stock.fit(numbers[: len(train)], train.labels, batch_size=128, shuffle=False, verbose=0)
    model.fit(click_model.batches(train), verbose=0)
    auc = roc_auc_score(held_out.labels, model.predict(click_model.batches(held_out), verbose=0))
    stock_auc = roc_auc_score(held_out.labels, stock(tf.constant(numbers[len(train) :])))
    print(f"AUC {auc:.4f}, and {stock_auc:.4f} with stock layers")
    assert auc >= 0.74
    assert abs(auc - stock_auc) <= 0.005


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("plain.txt", text_of(ROWS).encode()),
        ("packed.gz", gzip.compress(text_of(ROWS).encode())),
        ("excel.csv", text_of([HEADER, *ROWS, [""] * 40], ",", "\r\n").encode("utf-8-sig")),
        ("trailing.tsv", text_of(ROWS, end="\t\n").encode()),
        ("spaced.csv", text_of([ROWS[0], [], ROWS[1], []], ";").encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_criteo_files_as_people_save_them(name, data, tmp_path):
    (tmp_path / name).write_bytes(data)
    log = click_logs.read_criteo(tmp_path / name, 5)
    assert log.labels.tolist() == [1, 0]
    assert log.counts[:, :4].tolist() == [[-1000, -1, 3, 0], [1, 1, 1, 1]]
    assert log.categories[:, :2].tolist() == [["", "68fd1e64"], ["00001e10", "00001e10"]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a table"),
        (text_of([["Clicks of May"], *ROWS]).encode(), "first line"),
        (text_of([row[1:] for row in ROWS]).encode(), "has 39"),
        (text_of([ROWS[0], ROWS[1][:20]]).encode(), "row 2 has fewer"),
        (text_of([ROWS[0], ["2", *ROWS[1][1:]]]).encode(), "row 2 must start with a label"),
        (text_of([ROWS[0], ["0", "1.000", *ROWS[1][2:]]]).encode(), "row 2 .* 13 integers"),
        (text_of(ROWS).encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_get_a_message_that_names_the_cause(data, message, tmp_path):
    (tmp_path / "log").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        click_logs.read_criteo(tmp_path / "log", 5)
