"""Loosely coupled training: replicas that step on their own, and meet once a round."""
