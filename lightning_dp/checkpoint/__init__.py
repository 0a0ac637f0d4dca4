"""Training state by parameter name, to and from a full file or a sharded folder."""
