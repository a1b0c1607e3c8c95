"""Running jobs: a supervisor that talks to the store, and children that call tasks."""
