"""Fetches objects from servers, through failed requests."""
