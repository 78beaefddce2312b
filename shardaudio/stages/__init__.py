"""The stages of a pipeline, one in each file."""
