"""The program behind `scripts/gpu-check`. It imports only the standard library, and never uses a GPU itself."""
