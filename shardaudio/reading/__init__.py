"""Opens the shards of one lane, and reads a span of each."""
