"""What `PipelineStrategy` adds to Lightning's loops: windows of batches, and the last stage's results."""
