"""Capturing CUDA graphs beside an engine that keeps the GPU busy."""

from typing import Any

from shadow_core.in_engine.hooks import Hook, Original


def _begin(original: Original, capture: Any) -> Any:
    """torch waits for the device before each capture, and so for a turn on a shared GPU.

    Piecewise graphs take thousands of captures. Work on the capturing stream is in order anyway.
    """
    import torch

    if capture.capture_stream != torch.cuda.current_stream():
        return original(capture)
    synchronize, torch.cuda.synchronize = torch.cuda.synchronize, lambda *_: None
    try:
        return original(capture)
    finally:
        torch.cuda.synchronize = synchronize


HOOK = Hook("torch.cuda.graphs:graph.__enter__", _begin, fires=False)
