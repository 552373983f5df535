"""An attempt from start to end, in an agent's trainer process or in `fit`."""
