"""Check `lightning-dp plan` against real runs, published runs, and one rank of a large job."""
