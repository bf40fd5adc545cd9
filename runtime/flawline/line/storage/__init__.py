"""Records and stored images."""
