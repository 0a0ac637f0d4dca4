"""Two pipeline stages, against the same model split by hand and against ZeRO-3."""
