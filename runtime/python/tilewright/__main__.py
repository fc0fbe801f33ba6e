"""`python -m tilewright` is the `tilewright` command."""

from ._command import main

main()
