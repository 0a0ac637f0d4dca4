"""Elastic DiLoCo under kills and a network partition, against a run without faults."""
