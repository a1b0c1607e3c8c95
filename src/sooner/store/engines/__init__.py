"""The two SQL dialects, the notation that they share, and notifications."""
