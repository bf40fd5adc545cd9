"""Config files, the file system, progress bars and third-party imports."""
