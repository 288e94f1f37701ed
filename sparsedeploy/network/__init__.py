"""The one form that every model takes: its evaluation, compaction and file."""
