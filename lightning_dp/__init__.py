"""Data-parallel training strategies for PyTorch Lightning."""
