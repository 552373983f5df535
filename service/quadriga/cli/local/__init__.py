"""A coordinator and workers on this machine, and the child processes that run them."""
