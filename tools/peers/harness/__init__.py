"""How cases are built, checked and timed. The command's own process imports no PyTorch."""
