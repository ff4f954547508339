"""How frames are held."""
