"""From documents to tokens, and from tokens to packed rows."""
