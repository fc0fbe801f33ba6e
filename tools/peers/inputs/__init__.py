"""The tensors of the cases, in the forms that both the suites and the peers take."""
