"""Runs first in each Python of a test cluster's nodes, and hides from it the folder that stands for the driver's disk."""

import gc
import os
import sys

HIDDEN = os.environ["DRIVERS_DISK"]


def hide(event, arguments):
    if event in ("open", "os.listdir", "os.scandir", "os.chdir") and str(arguments[0]).startswith(HIDDEN):
        raise FileNotFoundError(2, "It is on another machine", str(arguments[0]))


gc.set_threshold(200_000)
sys.addaudithook(hide)
