"""What users pass in: specs, options and arguments, checked."""
