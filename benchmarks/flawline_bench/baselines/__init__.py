"""The implementations that flawline is compared with."""
