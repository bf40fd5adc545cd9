"""Stubs, fixture data and emulators that the tests share."""
