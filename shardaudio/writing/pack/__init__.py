"""Packs folders, manifests and other shards into shards."""
