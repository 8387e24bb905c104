"""What every layer shares: errors, element types, files, options and the stored formats."""
