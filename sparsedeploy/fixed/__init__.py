"""Fixed-point arithmetic: quantization, the overflow proof and the integer simulator."""
