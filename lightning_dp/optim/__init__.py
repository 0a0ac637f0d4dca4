"""Optimizers for large batches and slow links."""
