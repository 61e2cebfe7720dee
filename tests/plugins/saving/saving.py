"""A plugin for vLLM. If $BRAKES/die-in-a-save exists, it dies once it has stored one layer."""

import functools
import os
import signal
from pathlib import Path


@functools.cache
def register():
    import safetensors.torch

    def save_and_die(*args):
        save(*args)
        if (order := Path(os.environ["BRAKES"], "die-in-a-save")).exists():
            order.unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    save, safetensors.torch.save_file = safetensors.torch.save_file, save_and_die
