"""Gives each system a Python of its own, since the peers need other TensorFlow versions."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[1] / ".peers"


@dataclass(frozen=True)
class Environment:
    python: str
    installs: tuple[str, ...]  # the arguments of one `pip install` each


ENVIRONMENTS = {
    "deepray": Environment("3.10", ("tensorflow==2.15.0", "--no-deps deepray==0.21.97")),
    "tfra": Environment(
        "3.11",
        (
            "tensorflow==2.16.2 tf-keras==2.16.0 "
            "tensorflow-recommenders-addons==0.8.1 setuptools<80",
        ),
    ),
    "fbgemm": Environment("3.11", ("torch==2.13.0 numpy fbgemm-gpu-cpu==1.8.0",)),
}


def python_for(system: str) -> Path:
    """Returns the interpreter that runs `system`, installing it on first use."""
    if system not in ENVIRONMENTS:
        return Path(sys.executable)
    environment, folder = ENVIRONMENTS[system], FOLDER / system
    python, stamp = folder / "bin" / "python", folder / "installed"
    if stamp.exists() and stamp.read_text() == repr(environment):
        return python
    base = shutil.which(f"python{environment.python}")
    if base is None:
        raise SystemExit(f"{system} needs python{environment.python} on the PATH.")
    print(f"Installing {system} in {folder}", file=sys.stderr)
    with_pyenv = {**os.environ, "PYENV_VERSION": environment.python}
    subprocess.run([base, "-m", "venv", "--clear", folder], check=True, env=with_pyenv)
    for arguments in environment.installs:
        subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments.split()], check=True)
    stamp.write_text(repr(environment))
    return python
