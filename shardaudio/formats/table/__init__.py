"""Parquet and Arrow, in which a row is a sample. Start with `_archive.py`."""
