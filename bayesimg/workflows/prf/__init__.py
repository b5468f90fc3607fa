"""Population receptive field mapping."""
