"""Keeps remote shards on a local disk."""
