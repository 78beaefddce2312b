"""Padded batches of audio: their rows, their buckets and their memory."""
