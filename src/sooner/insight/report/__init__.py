"""Where waiting time went."""
