"""Fine-tuning a Hugging Face model: the memory of loading it, and the step of the example."""
