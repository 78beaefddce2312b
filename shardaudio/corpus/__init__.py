"""Lists the samples of a corpus of loose files, from its folder or its manifests."""
