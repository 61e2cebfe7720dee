"""Pages that outlive an engine: the service that holds them and the engine's use of them."""
