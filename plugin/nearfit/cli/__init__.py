"""Commands: wiring and reports."""
