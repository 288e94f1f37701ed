"""Compile, run, emulate and compare what was exported."""
