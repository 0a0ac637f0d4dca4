"""Save and load training state by parameter name, as a full file or as a sharded folder."""
