"""Values, the books and the fit rule. Nothing here does I/O."""
