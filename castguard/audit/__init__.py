"""Judge models without changing them: `scan` audits Casts, and `check` anyone's conversion."""
