"""Fill and verify files of any length: fit on a sample, then process chunks locally or on a Dask cluster."""
