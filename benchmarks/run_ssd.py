"""Training with a tenth of each large table in memory. Files go under TMPDIR."""

import tempfile

import run_ours
import tensorflow as tf
import workloads

import tf_embedvar as ev


def measure(work: workloads.Workload, form: str) -> list[float]:
    """`cached` leaves the files in the page cache, and `uncached` drops them before every step."""
    with tempfile.TemporaryDirectory() as folder:

        def options(rows: int) -> dict:
            budget, cold = work.dram_bytes(rows), "rocksdb" if form == "rocksdb" else "segments"
            return {"storage": budget and ev.Storage(budget, folder, cold=cold)}

        layers = run_ours.make_layers(work, options)
        step, inputs = run_ours.make_step(work, layers, "list"), run_ours.make_inputs(work, "list")
        for layer, rows in zip(layers, work.rows, strict=True):  # so that records have slots
            for keys in workloads.fill_chunks(rows):
                slots = {"accumulator": tf.fill([len(keys), work.dim], 0.1)}
                layer.table.write(ev.Rows(keys, slots["accumulator"], slots=slots))
        if form == "uncached":
            return workloads.step_times(
                step, inputs, lambda: workloads.drop_from_page_cache(folder)
            )
        return workloads.step_times(step, inputs)


if __name__ == "__main__":
    workloads.main("ssd", measure, forms=("cached", "uncached", "rocksdb"))
