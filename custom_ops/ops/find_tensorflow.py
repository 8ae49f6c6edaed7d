"""Prints a CMake list: TensorFlow's version, headers, library and preprocessor definitions."""

from pathlib import Path

import tensorflow as tf

library = Path(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2")
definitions = [flag[2:] for flag in tf.sysconfig.get_compile_flags() if flag.startswith("-D")]
print(tf.__version__, tf.sysconfig.get_include(), library, *definitions, sep=";")
