"""Every workaround for XLA: its ops, variables and arrays, merged kernels, and programs."""
