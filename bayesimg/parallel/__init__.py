"""The block runner, on threads or a Dask cluster."""
