"""What workers keep in the store: leases, tasks, schedules and estimates."""
