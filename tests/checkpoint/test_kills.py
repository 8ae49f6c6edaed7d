"""Kills a process that trains, saves, prunes and compacts, and restores what it had finished."""

import multiprocessing
import os
import time

import numpy as np
import pytest
import tensorflow as tf
from crash_victim import KEYS, Run, ids_of, train_for_ever
from helpers import equal

KILLS = int(os.environ.get("EV_TEST_KILLS", "6"))


@pytest.mark.parametrize("kind", ["incremental", "stock"])
def test_the_newest_finished_checkpoint_restores_whole(kind, tmp_path):
    processes, rng = multiprocessing.get_context("forkserver"), np.random.default_rng(0)
    processes.set_forkserver_preload(["tensorflow", "keras"])
    run = Run(kind, tmp_path)
    for _ in range(KILLS // 2):
        ours, theirs = processes.Pipe()
        victim = processes.Process(target=train_for_ever, args=(kind, tmp_path, theirs))
        victim.start()
        try:
            assert ours.poll(120)
            time.sleep(rng.uniform(0, 1))
            assert victim.is_alive()
        finally:
            victim.kill()
            victim.join()
        while ours.poll():
            finished = ours.recv()

        run.restore()
        steps, rows = int(run.step), run.layer.table.snapshot()
        assert finished <= steps <= finished + 1
        counts = np.bincount(np.concatenate(list(map(ids_of, range(steps)))), minlength=KEYS)
        equal([rows.keys, rows.frequencies], [np.flatnonzero(counts), counts[counts > 0]])
        equal(rows.values, tf.repeat(rows.frequencies[:, None], 16, axis=1))
        assert len(list((tmp_path / "ssd").iterdir())) == 1  # the victim's files were reclaimed
