"""Watching tests one by one: for the pytest fixture, and for `detsan run` around a test runner."""
