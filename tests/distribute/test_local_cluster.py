"""Each of these needs a coordinator of its own."""

import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from helpers import ROOT, run_python

pytestmark = pytest.mark.cluster

# This runs in a network namespace of its own, and looks in from a second one.
CONFINED = """
    import json, os, socket, subprocess, sys
    from pathlib import Path
    import tensorflow as tf, tf_embedvar as ev
    from cluster_helpers import endless, small_model

    def shell(command):
        subprocess.run(command, shell=True, check=True)

    outside = subprocess.Popen(
        ["unshare", "--net", "sh", "-c", "echo; cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    outside.stdout.readline()
    there = f"nsenter --net=/proc/{outside.pid}/ns/net"
    shell(f"ip link set lo up && ip link add here type veth peer name there netns {outside.pid}")
    shell("ip address add 10.9.0.1/24 dev here && ip link set here up")
    shell(f"{there} ip address add 10.9.0.2/24 dev there && {there} ip link set there up")

    def is_reachable(address):
        port = address.rpartition(":")[2]
        code = f"import socket; socket.create_connection(('10.9.0.1', {port}), 10)"
        command = [*there.split(), sys.executable, "-c", code]
        return subprocess.run(command, capture_output=True).returncode == 0

    stock = tf.distribute.Server({"ps": ["127.0.0.1:2221"]})
    assert is_reachable(":2221"), "a stock server listens everywhere, whatever its address"

    config = {"cluster": {"ps": ["a:1", "localhost:2222"]}, "task": {"type": "ps", "index": 1}}
    by_hand = subprocess.Popen(
        [Path(sys.executable).with_name("tf-embedvar"), "server", "--until-stdin-ends"],
        env=os.environ | {"TF_CONFIG": json.dumps(config)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    with ev.distribute.local_cluster(1, 1) as cluster:
        assert by_hand.stdout.readline() == b"Serving at localhost:2222, for this host only\\n"
        trainer = ev.distribute.Trainer(cluster, small_model)
        trainer.scale(ps=[*trainer.ps, "localhost:2222"])
        trainer.fit(endless, 1, 3, verbose=0)
        addresses = tf.nest.flatten(cluster.cluster_spec().as_dict())
        assert len(addresses) == 4
        assert not any(map(is_reachable, [*addresses, trainer.control_address]))
"""


def test_no_server_on_loopback_can_be_reached_from_another_network_namespace():
    if subprocess.run("unshare -rn ip link add type veth", shell=True).returncode:
        pytest.skip("this needs user namespaces, veth devices and iproute2")
    code = f"import sys; sys.path.append({str(ROOT / 'tests')!r})\n{textwrap.dedent(CONFINED)}"
    command = ["unshare", "-rn", sys.executable, "-c", code]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-3000:]


def test_processes_end_with_an_exception_and_with_a_killed_coordinator():
    output = run_python("""
        import os, pytest, tensorflow as tf, tf_embedvar as ev
        from cluster_helpers import endless, small_model
        with pytest.raises(KeyError), ev.distribute.local_cluster(1, 1) as cluster:
            processes = list(cluster.processes.values())
            first = ev.distribute.Trainer(cluster, small_model)
            raise KeyError
        assert all(process.poll() is not None for process in processes)
        assert ev.EmbeddingVariable(2)([1]).shape == (1, 2)

        with ev.distribute.local_cluster(1, 1) as cluster:
            ev.distribute.Trainer(cluster, small_model).fit(endless, 1, 2, verbose=0)
            with pytest.raises(ValueError, match="closed"):
                first.model.layers[2].layers[0].table.size()
            with pytest.raises(tf.errors.OpError):
                first.model.layers[-1].kernel.numpy()
            print(*(process.pid for process in cluster.processes.values()), flush=True)
            os._exit(0)
    """)

    def is_running(pid):
        stat = Path(f"/proc/{pid}/stat")
        return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"

    deadline = time.monotonic() + 30
    while any(map(is_running, output.split())):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert len(output.split()) == 2
