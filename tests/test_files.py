import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from sparring.core.io import atomic


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_weights_are_as_readable_as_the_users_other_files(tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        with atomic(tmp_path / "checkpoint") as scratch:
            scratch.mkdir()
            save_file({"weight": np.zeros(1)}, scratch / "weights.safetensors")
    finally:
        os.umask(before)
    assert (tmp_path / "checkpoint/weights.safetensors").stat().st_mode & 0o777 == mode
