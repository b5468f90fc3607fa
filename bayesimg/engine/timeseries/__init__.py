"""Models whose signal is a whole time series."""
