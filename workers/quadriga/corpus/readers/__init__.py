"""From files of any supported format to documents."""
