"""The observers of a run, and the records that they are handed."""
