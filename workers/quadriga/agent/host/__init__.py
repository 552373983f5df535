"""Inspects the agent's machine: its devices, its disk, its addresses and its health."""
