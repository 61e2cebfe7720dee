"""Python runs this at its start. A sixth of an engine's imports would go to collecting garbage."""

import gc

gc.set_threshold(100_000)
