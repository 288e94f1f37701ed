"""Estimators, their solvers and gates, and cross-validation."""
