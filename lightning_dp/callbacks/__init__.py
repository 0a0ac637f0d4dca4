"""Callbacks for scaling up, which work under Lightning's own strategies too."""
