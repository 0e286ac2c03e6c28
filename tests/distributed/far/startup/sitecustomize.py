"""Runs first in each Python of a test cluster's nodes, and hides the driver's folder from it."""

import gc
import os
import sys

HIDDEN = os.environ["DRIVERS_DISK"]


def hide(event, arguments):
    if event in ("open", "os.listdir", "os.scandir", "os.chdir") and str(arguments[0]).startswith(HIDDEN):
        raise FileNotFoundError(2, "It is on another machine", str(arguments[0]))


gc.set_threshold(200_000)
sys.addaudithook(hide)
