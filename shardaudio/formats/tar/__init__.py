"""The tar format."""
