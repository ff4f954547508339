"""What decides a draw: priorities, masses, windows and the sum tree."""
