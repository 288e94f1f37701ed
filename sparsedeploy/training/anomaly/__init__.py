"""Training an anomaly model from normal data alone."""
