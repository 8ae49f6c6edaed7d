import re
import subprocess
import sys

import pytest
from helpers import ROOT


@pytest.mark.cluster
def test_it_scales_twice_and_learns():
    command = [sys.executable, ROOT / "examples/elastic_training.py", "--examples", "20000"]
    output = subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True, timeout=600
    ).stdout
    assert [line.count(":") for line in re.findall("servers are .*", output)] == [3, 1]
    assert float(re.search(r"AUC: (\S+)", output)[1]) > 0.68
