"""Training and gradual pruning of a network with one hidden layer."""
