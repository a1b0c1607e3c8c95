"""Working in a caller's own connection or session, of any library."""
