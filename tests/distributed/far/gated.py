"""Nim, which holds up the workers so that a node is certain to die in the middle of its work."""

import os
import time
from itertools import count
from pathlib import Path

from nim import Nim

STARTED = count()


class Gated(Nim):
    """Once `armed` is in the folder `signs`, each worker starts so many episodes, and then waits for `killed`."""

    def __init__(self, signs: str, after: int):
        self.signs, self.after = signs, after

    def start(self, seed):
        signs = Path(self.signs)
        if "NODE" in os.environ and (signs / "armed").exists() and next(STARTED) == self.after:
            (signs / os.environ["NODE"]).touch()
            while not (signs / "killed").exists():
                time.sleep(0.02)
        return super().start(seed)
