"""Shard formats. `_archive.py` says what a format is, and `_detect.py` lists them."""
