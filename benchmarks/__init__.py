"""The reference benchmark: `python -m benchmarks` times our strategies beside their peers (Linux only)."""
