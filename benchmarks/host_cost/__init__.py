"""What a step and a save cost the host of rank 0 in a large job, measured in one process."""
