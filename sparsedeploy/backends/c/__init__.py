"""Generation of a C library from a quantized network."""
