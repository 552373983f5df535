"""The decoder-only transformer and its kernels."""
