"""Where episodes start, end and break, in each kind of stream."""
