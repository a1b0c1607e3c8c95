"""Where waiting time went: attribution, verdicts and log readers."""
