"""One run, from its options to its verdict. Nothing here imports pytest."""
