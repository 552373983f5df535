"""Sees a model of any library as named arrays, and puts it together again."""
