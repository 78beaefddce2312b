"""The iterators that run stages, and that can say where they stand."""
