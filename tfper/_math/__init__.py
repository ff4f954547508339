"""Pure tensor functions. They hold no state."""
