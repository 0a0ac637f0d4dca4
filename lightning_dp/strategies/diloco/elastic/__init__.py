"""The glue between Lightning's loops and `lightning_dp.replicas.elastic`."""
