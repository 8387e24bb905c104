"""Judge models without converting them: scan and check."""
