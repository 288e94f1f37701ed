"""From labelled rows to a cross-validated Network."""
