"""The compiled training and evaluation steps, and the Trainer that holds their state."""
