"""The command-line interface: experiment files, their starter templates, and reports."""
