"""Reports on memory snapshots. None of this needs PyTorch or a GPU."""
