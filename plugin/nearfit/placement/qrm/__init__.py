"""Katalyst's dynamic memory policy, as functions of the node's state. docs/qrm.md describes it."""
