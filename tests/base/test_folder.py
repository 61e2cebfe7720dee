import fcntl
import os
import threading

import pytest

from shadow_core.base.errors import ShadowError
from shadow_core.base.folder import Folder, try_lock


def test_a_role_is_refused_for_its_holder_and_not_for_one_who_looks(tmp_path):
    folder = Folder.create(str(tmp_path / "worker"))
    looking = try_lock(folder.path / "gateway.lock", fcntl.LOCK_SH)
    threading.Timer(0.1, os.close, [looking]).start()
    folder.claim("gateway")
    assert folder.is_claimed("gateway")
    with pytest.raises(ShadowError, match="its gateway is already running"):
        folder.claim("gateway")
