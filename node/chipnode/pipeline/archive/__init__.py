"""`detect --cluster`: detection in an archive of files, with one Dask task for each scene or video."""
