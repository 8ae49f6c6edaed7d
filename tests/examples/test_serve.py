import subprocess

import numpy as np
import tensorflow as tf
from helpers import EXTREME_KEYS, ROOT, equal, one_table

import tf_embedvar as ev


def test_a_cpp_host_loads_the_library_and_serves_an_export(tmp_path):
    model, table = one_table(3)
    table.insert(EXTREME_KEYS[:3], np.arange(9).reshape(3, 3))
    ev.serving.export(model, tmp_path / "export")
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        graph = tf.compat.v1.saved_model.load(session, ["serve"], str(tmp_path / "export"))
    signature = graph.signature_def["serving_default"]
    ops = [
        x.name.partition(":")[0] for x in (*signature.inputs.values(), *signature.outputs.values())
    ]

    libraries = tf.sysconfig.get_lib()
    build = ["g++", ROOT / "examples/serve.cc", "-o", tmp_path / "serve"]
    build += [f"-I{tf.sysconfig.get_include()}", f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
    build += ["-l:libtensorflow_cc.so.2", "-l:libtensorflow_framework.so.2"]
    subprocess.run(build, check=True)
    command = [tmp_path / "serve", ev.op_library_path(), tmp_path / "export", *ops]
    output = subprocess.check_output([*command, *map(str, EXTREME_KEYS)], text=True)
    equal(np.array(output.split(), np.float32).reshape(5, 3), model(EXTREME_KEYS))
