"""Turns a sample's members into values, by extension."""
