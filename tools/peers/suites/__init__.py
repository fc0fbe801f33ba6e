"""The cases: a module for each suite, which gives the tensors, the reference and the contenders."""
