"""The buffer, put together from the parts in the other folders."""
