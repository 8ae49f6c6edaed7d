import contextlib
import subprocess
import sys

from helpers import ROOT


def test_a_server_follows_a_trainer_in_another_process(tmp_path):
    with contextlib.ExitStack() as stack:
        processes = []
        for role in ("train", "serve"):
            command = [sys.executable, ROOT / "examples/live_serving.py", role, tmp_path]
            process = stack.enter_context(
                subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            )
            stack.callback(process.kill)
            processes.append(process)
        trained, served = (
            [line.split() for line in process.communicate(timeout=180)[0].splitlines()]
            for process in processes
        )
    assert served[-1][2:] == ["item3", "item4", "item5"]  # the others were evicted
    for written, _, item in trained:
        assert min(float(line[0]) for line in served if item in line) - float(written) < 2
