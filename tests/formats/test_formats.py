"""The samples of every format version open, here and in a reader written from docs/format.md."""

import io
import itertools
import struct
from pathlib import Path

import google_crc32c
import keras
import numpy as np
import pytest
import tensorflow as tf
from formats.make_sample import PROBE, contents, make_model
from helpers import close, equal, ones_layer

import tf_embedvar as ev

SAMPLES = sorted(Path(__file__).parent.glob("v[0-9]*"))
ROUTES = [
    *itertools.product(SAMPLES, ["chain", "ckpt", "model.keras", "model.weights.h5"]),
    *itertools.product(SAMPLES[1:], ["sharded"]),
]


@pytest.mark.parametrize(("sample", "route"), ROUTES, ids=lambda value: Path(value).name)
def test_a_sample_opens_whole_and_trains_on(sample, route):
    model, path = make_model(), str(sample / route)
    model.optimizer.build(model.trainable_weights)
    if route == "chain":
        ev.checkpoint.IncrementalManager(tf.train.Checkpoint(model), path).restore()
    elif route in ("ckpt", "sharded"):
        tf.train.Checkpoint(model).read(path).assert_consumed()
    elif route == "model.keras":
        model = keras.saving.load_model(path)
    else:
        model.load_weights(path)
    expected, actual = np.load(sample / "expected.npz"), contents(model)
    assert set(actual) == set(expected)
    for name, array in actual.items():
        close(array, expected[name], 1e-3) if "/" not in name else equal(array, expected[name])


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_a_sample_export_serves(sample):
    loaded = tf.saved_model.load(str(sample / "export"))
    expected = np.load(sample / "expected.npz")["before"]
    close(loaded.serve(PROBE), expected)
    close(ev.serving.LiveModel(sample / "export")(PROBE), expected)
    live = ev.serving.LiveModel(sample / "export", sample / "chain", poll_seconds=None)
    assert "delta" in live.version
    close(live(PROBE), expected)


def checksum(data):
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


class Fields(io.BytesIO):
    def array(self, dtype, *shape):
        size = np.dtype(dtype).itemsize * int(np.prod(shape))
        return np.frombuffer(self.read(-size // 8 * -8)[:size], dtype).reshape(shape)

    def words(self, count):
        return self.array("<u8", count).tolist()

    def text(self):
        return self.array("u1", *self.words(1)).tobytes().decode()


def read_table(prefix, key):
    """Returns (frequency, version, values and slots or None) by key."""
    reader, table = tf.train.load_checkpoint(str(prefix)), {}
    names = (f"{key}/.FRAMES/{number}" for number in itertools.count())
    for name in itertools.takewhile(reader.has_tensor, names):
        frame = reader.get_tensor(name).tobytes()
        assert struct.unpack("<Q", frame[-8:]) == (checksum(frame[:-8]),)
        magic, version, kind, _ = struct.unpack("<4sHHQ", frame[:16])
        assert (magic, version) == (b"EVRS", 1)
        fields = Fields(frame[16:-8])
        if kind == 3:
            fields.text(), fields.words(2)
            table = read_table(prefix.with_name(fields.text()), fields.text())
        if kind != 2:
            continue
        width = fields.words(6)[2]
        fields.text()
        slots = [(fields.text(), fields.words(2)[0]) for _ in range(*fields.words(1))]
        slot_width = sum(columns for _, columns in slots)
        count, waiting, linked, removed, _, link_type = fields.words(6)
        keys, *usage = fields.array("<i8", 3, count + waiting + linked).tolist()
        rows = np.hstack([fields.array("<f4", count, n) for n in (width, slot_width)]).tolist()
        rows += [None] * waiting
        value_type = np.dtype(["<f4", "<f2"][link_type])
        slots_at = 8 + -width * value_type.itemsize // 4 * -4
        for segment, number in fields.array("<u4", linked, 2):
            records = reader.get_tensor(f"{key}/.SEGMENTS/{segment}")
            record = records.reshape(-1, slots_at + 4 * slot_width + 4)[number].tobytes()
            assert struct.unpack("<I", record[-4:]) == (checksum(record[:-4]),)
            values = np.frombuffer(record, value_type, width, 8)
            rows.append([*values, *np.frombuffer(record, "<f4", slot_width, slots_at)])
        table |= zip(keys, zip(*usage, rows, strict=True), strict=True)
        for gone in fields.array("<i8", removed):
            table.pop(gone, None)
        _, cell_bytes, blocks = fields.words(3)
        assert len(fields.read()) == blocks * (8 + 64 * cell_bytes)
    return table


def test_the_documented_format_is_enough_to_read_shards_and_int8_rows():
    sample, expected = SAMPLES[1], np.load(SAMPLES[1] / "expected.npz")
    keys, values = expected["counted/keys"], expected["counted/values"]
    reader = tf.train.load_checkpoint(str(sample / "sharded"))
    found, covered = {}, 0
    for entry in reader.get_variable_to_shape_map():
        shard = entry.removesuffix("/.BUCKETS")
        if shard != entry and b"counted" in reader.get_tensor(f"{shard}/.FRAMES/0").tobytes():
            covered += np.unpackbits(reader.get_tensor(entry), bitorder="little")
            found |= read_table(sample / "sharded", shard)
    equal(covered, np.ones(4096))
    equal([found[key][2][:3] for key in keys], values)

    reader = tf.train.load_checkpoint(str(sample / "int8/variables/variables"))
    tensors = [reader.get_tensor(x) for x in reader.get_variable_to_shape_map() if "frames" in x]
    ((_, frame),) = [frames for frames in tensors if b"counted" in frames[0]]
    assert struct.unpack("<4sHH", frame[:8]) == (b"EVRS", 2, 4)
    fields = Fields(frame[16:-8])
    width = fields.words(8)[2]
    count, *_, value_type = fields.words(6)
    order = np.argsort(fields.array("<i8", count))
    rows = fields.array([("bytes", "i1", width), ("scale", "<f4")], count)[order]
    assert value_type == 3
    close(rows["bytes"] * rows["scale"][:, None], values, 1 / 250)
    served = tf.saved_model.load(str(sample / "int8"))
    close(served.serve(PROBE), expected["before"], 0.01)


def test_the_documented_format_is_enough_to_read_a_chain():
    chain, expected = SAMPLES[0] / "chain", np.load(SAMPLES[0] / "expected.npz")
    entries = [name for name, _ in tf.train.list_variables(str(chain / "full-00000001"))]
    (key,) = {name.partition("/.SEGMENTS/")[0] for name in entries if "/.SEGMENTS/" in name}
    table = read_table(chain / "delta-00000002", key)
    keys, waiting = expected["counted/keys"], expected["counted/filtered_keys"]
    assert sorted(table) == sorted([*keys, *waiting])
    rows = np.hstack([expected["counted/values"], expected["counted/accumulator"]])
    equal([table[key][2] for key in keys], rows)
    equal([table[key][0] for key in waiting], expected["counted/filtered_frequencies"])
    equal([table[key][1] for key in keys], expected["counted/versions"])


def make_frame(version, kind, body=b""):
    start = b"EVRS" + struct.pack("<HHQ", version, kind, 1) + body
    return np.frombuffer(start + struct.pack("<Q", checksum(start)), "uint8")


@pytest.mark.parametrize(
    ("parent", "message"), [(b"../other", "malformed"), (b"the.self", "own ancestor")]
)
def test_a_delta_cannot_lead_out_of_its_folder_or_round_in_a_circle(parent, message, tmp_path):
    body = struct.pack("<QQQQ8sQ8sQ", 0, 3, 1, 8, parent, 1, b"t", 0)
    path = str(tmp_path / "the.self")
    tensors = [tf.constant(make_frame(1, 3, body))]
    tf.raw_ops.SaveV2(
        prefix=path, tensor_names=["t/.FRAMES/0"], shape_and_slices=[""], tensors=tensors
    )
    with pytest.raises(tf.errors.DataLossError, match=message):
        ev.checkpoint.warm_start(ones_layer(), path, "")


def test_a_newer_version_is_refused_by_name():
    layer, frame = ones_layer(), make_frame(77, 1)
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"format version 77.*Upgrade"):
        layer.load_own_variables({"frame_0": frame})
    equal(layer([1]), 1)
