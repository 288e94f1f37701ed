"""Partial least squares, and the other local models of clusterwise regression."""
