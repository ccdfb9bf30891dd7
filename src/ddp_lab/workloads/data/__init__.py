"""Users' rows in, clean examples out. Nothing here needs torch."""
