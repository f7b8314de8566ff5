"""The single writer of the node's state. It knows no front end and no particular enforcer."""
