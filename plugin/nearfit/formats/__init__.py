"""The versioned forms of the node's state: the checkpoint, the node annotation and the status report."""
