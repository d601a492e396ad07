"""Which operating system this is."""

from __future__ import annotations

import os
import sys

# Set by the tests, so that the code for other systems runs on Linux too. Spawned workers inherit it.
AVOID_LINUX = "_ROBUSTLOADER_AVOID_LINUX"


def is_linux() -> bool:
    return sys.platform.startswith("linux") and AVOID_LINUX not in os.environ
