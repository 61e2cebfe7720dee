"""What a process is doing while its engine is late."""

import sys
import threading
import traceback
from types import FrameType

from shadow_core.protocol.engine import Whereabouts

# Parts of the paths of code that is slow only the first time. Compiled code also *runs* under
# torch/_inductor and triton/compiler, so those are not here whole.
_SLOW_ONCE = """
    /triton/backends/ /triton/compiler/code_generator /triton/runtime/autotuner
    /triton/runtime/build /torch/_dynamo/convert_frame /torch/_inductor/compile_fx
    /torch/_inductor/async_compile /torch/_inductor/runtime/benchmarking /torch/utils/cpp_extension
    /cutlass/base_dsl/compiler /cutlass/base_dsl/dsl /tilelang/engine/ /jit/core /jit/cpp_ext /nvrtc
    /tvm_ffi/cpp/ /autotuner /xgrammar/compiler /lora/worker_manager /lora/lora_manager
    importlib._bootstrap
"""
_COMPILES = ("/triton/", "/torch/_inductor/")  # in which a function's name says it


def _is_slow_once(frame: FrameType) -> bool:
    file, name = frame.f_code.co_filename, frame.f_code.co_name
    return any(part in file for part in _SLOW_ONCE.split()) or (
        "compile" in name and any(part in file for part in _COMPILES)
    )


class Stalls:
    def __init__(self, thread: threading.Thread) -> None:
        self._thread = thread
        self._last: tuple[FrameType, int] | None = None  # kept, so that no later call can be it
        self._place = 0

    def look(self) -> Whereabouts:
        frame = sys._current_frames().get(self._thread.ident or 0)
        if frame is None:
            return Whereabouts(False, 0, "")
        self._place += self._last != (frame, frame.f_lasti)
        self._last = frame, frame.f_lasti
        stack = list(traceback.walk_stack(frame))
        lines = (f"  {f.f_code.co_filename}:{n} in {f.f_code.co_name}" for f, n in stack[::-1])
        return Whereabouts(any(_is_slow_once(f) for f, _ in stack), self._place, "\n".join(lines))
