"""The ops and the checkpoint on two real parameter servers. The ops alone are loaded there."""

import contextlib
import json
import socket
import subprocess
import sys

import numpy as np
import tensorflow as tf
from helpers import assert_same_rows, run_python, train

import tf_embedvar as ev

SERVER = """
import json, sys, tensorflow as tf
tf.load_op_library(sys.argv[1])
tf.distribute.Server(json.loads(sys.argv[2]), "ps", int(sys.argv[3])).join()
"""
CLIENT = """
    import json, numpy as np, tensorflow as tf, tf_embedvar as ev
    from helpers import train
    tf.config.experimental_connect_to_cluster(
        tf.train.ClusterSpec(json.loads(sys.argv[1])), "chief", make_master_device_default=False
    )
    groups = []
    for task in range(2):
        with tf.device(f"/job:ps/task:{task}"):
            groups.append(ev.GroupEmbedding([ev.EmbeddingVariable(4, seed=s) for s in (1, 2)]))
        assert f"/job:ps/replica:0/task:{task}" in groups[-1].layers[0].table.shards.handles[0].device
    optimizers = [ev.optimizers.Adam(0.1) for _ in groups]

    @tf.function
    def step(ids):
        for task, (group, optimizer) in enumerate(zip(groups, optimizers)):
            train(group, optimizer, ids + task)

    for ids in np.arange(60).reshape(3, 10, 2) % 17:
        step(ids)
    tf.train.Checkpoint(groups=groups).write(sys.argv[2])
"""


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def test_tables_on_two_servers_train_and_save_as_local_ones_do(tmp_path):
    cluster = json.dumps({"chief": [free_address()], "ps": [free_address(), free_address()]})
    with contextlib.ExitStack() as stack:
        for task in "01":
            command = [sys.executable, "-c", SERVER, ev.op_library_path(), cluster, task]
            stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        run_python(CLIENT, cluster, tmp_path / "ckpt")

    def make_group():
        return ev.GroupEmbedding([ev.EmbeddingVariable(4, seed=seed) for seed in (1, 2)])

    restored = [make_group(), make_group()]
    tf.train.Checkpoint(groups=restored).read(str(tmp_path / "ckpt")).assert_consumed()
    for task, remote in enumerate(restored):
        local, optimizer = make_group(), ev.optimizers.Adam(0.1)
        for ids in np.arange(60).reshape(3, 10, 2) % 17:
            train(local, optimizer, ids + task)
        for ours, theirs in zip(remote.layers, local.layers, strict=True):
            assert_same_rows(ours.table, theirs.table)
