"""The peers, each called as its own users call it."""
