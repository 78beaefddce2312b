"""The zip format."""
