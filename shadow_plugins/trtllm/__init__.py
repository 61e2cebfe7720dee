"""TensorRT-LLM has no plugin entry point, so `shadow_engine.pth` imports this in every program.

It therefore imports nothing, and only watches for the engine's own import.
"""

import sys

DISTRIBUTION = "tensorrt_llm"


class _Watch:
    seen = False

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == DISTRIBUTION and not self.seen:
            self.seen = True
            from shadow_core.in_engine import plugin

            plugin.activate(__name__)


sys.meta_path.insert(0, _Watch())
