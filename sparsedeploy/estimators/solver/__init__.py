"""The penalised linear problem under an ELM, lasso or ridge, and its solvers."""
