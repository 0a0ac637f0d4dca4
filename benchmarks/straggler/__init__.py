"""Samples a second and validation loss, with one of four ranks slower than the others."""
