"""An engine's top process, which starts, checks, parks, promotes and ends it."""
