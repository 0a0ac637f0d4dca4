"""The program behind `scripts/gpu-check`. Only its child processes use a GPU."""
