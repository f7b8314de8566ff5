"""Katalyst's dynamic memory policy, as functions of the books. docs/qrm.md states it."""
