"""Shard formats: bytes in, sample dicts out."""
