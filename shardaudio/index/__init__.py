"""The index of a shard, and the look-up of samples in it."""
