"""What the jaxpr of a loss tells: its FLOPs, its reduction, and what each weight is for."""
