"""Object detection: box decoding, tile merging, verdict rules and drawing."""
