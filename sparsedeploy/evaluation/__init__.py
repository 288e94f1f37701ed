"""Evaluation of a trained model: its scores on test data, and the effects of its inputs."""
