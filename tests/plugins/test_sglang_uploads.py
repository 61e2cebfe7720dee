"""Numbers that are sent to a busy GPU arrive as they were."""

import numpy as np
import pytest

from shadow_plugins.sglang import uploads


@pytest.mark.gpu
def test_no_upload_overwrites_one_that_is_on_its_way(monkeypatch):
    import torch

    monkeypatch.setattr(uploads, "ROOM", 1000)
    sender, chance = uploads.Uploads("cuda"), np.random.default_rng(0)
    given = [chance.integers(1 << 40, size=size) for size in (300, 0, 600, 300, 1001, 1000, 1)]
    sent = []
    for numbers in given:
        torch.cuda._sleep(10_000_000)
        sent.append(sender.send(numbers))
    assert [each.tolist() for each in sent] == [each.tolist() for each in given]
