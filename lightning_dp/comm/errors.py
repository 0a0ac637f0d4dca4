"""The two ways in which ranks fail to work together."""


class PeersLostError(RuntimeError):
    """Another rank did not come to a meeting."""


class RanksDisagreeError(RuntimeError):
    """Ranks reached different collective operations."""
