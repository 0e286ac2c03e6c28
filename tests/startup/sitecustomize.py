"""Runs first in each Python that a test starts.

Importing torch and Transformers makes millions of objects, and none is garbage. Walking them, as they are made and
again at exit, is a large part of a short process's time.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
