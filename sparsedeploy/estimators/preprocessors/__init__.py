"""Preprocessors for tables: which are proposed, and how each is fitted to training rows."""
