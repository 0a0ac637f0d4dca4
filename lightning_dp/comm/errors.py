"""The two ways in which ranks fail to work together."""


class PeersLostError(RuntimeError):
    """Raised on a rank whose peers failed, left early or did not arrive within the timeout.

    Args:
        *args: As for `RuntimeError`. The message names the root cause and its rank, if they are known.
    """


class RanksDisagreeError(RuntimeError):
    """Raised when the ranks reach different collectives, or hold different values where they must not."""
