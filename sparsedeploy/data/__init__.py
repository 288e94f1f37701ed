"""Reading of data files in three stages: file format, table layout and column roles."""
