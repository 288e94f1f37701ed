"""Jinja templates of the generated C and of the report."""
