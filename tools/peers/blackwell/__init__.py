"""The parts of `blackwell_layouts.py`."""
