"""Where frames go. Only this folder works out slots, keys and ids."""
