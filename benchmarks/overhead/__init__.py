"""What it costs a step to keep the ranks in step."""
