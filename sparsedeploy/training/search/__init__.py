"""Candidate models, their cross-validation, and selection within a budget."""
