"""Ways round what is slow in XLA on CPUs. Other devices never come here, nor does any model."""
