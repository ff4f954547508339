"""The user's Python objects, as a graph sees them: schedules, attributes, and overrides."""
