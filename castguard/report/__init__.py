"""The report: its format, and its terminal and HTML views."""
