"""The KV cache: what each layer keeps in it, and who owns each block."""
