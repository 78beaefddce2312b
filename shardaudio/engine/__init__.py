"""What a stage is, and what it can know: ids, its state, the scope and random keys."""
