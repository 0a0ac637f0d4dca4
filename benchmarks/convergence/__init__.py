"""What sending less costs in validation loss, and what it saves in time."""
