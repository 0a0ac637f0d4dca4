"""DiLoCo: replicas that train on their own, and average their progress once a round.

Start at `rounds.py`.
"""
