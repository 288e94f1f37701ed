"""Clusterwise regression: partitioning, gating and selection of the number of clusters."""
