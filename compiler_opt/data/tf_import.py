"""Imports TensorFlow as tf-agents needs it, with its start-up noise out of sight."""

from __future__ import annotations

import logging
import os

from compiler_opt.base.quiet import quietly

os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# oneDNN reorders sums by batch size, and its set-up outweighs networks this small.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
with quietly():
    import tensorflow as tf

if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "3":
    tf.get_logger().setLevel(logging.ERROR)

__all__ = ["quietly", "tf"]
