"""Saved states: what they hold, what they must fit, and how they move to other lanes."""
