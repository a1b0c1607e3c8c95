"""What Sooner tells of its jobs: why they wait, when they will start, and where time went."""
