"""All that differs between the versions of TensorRT-LLM."""

CHECKED: tuple[str, ...] = ()  # it has run against none
