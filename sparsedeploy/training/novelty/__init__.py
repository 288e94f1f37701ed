"""Fitting the novelty detector, which the manual calls the guard."""
