"""What users import: the app, its tasks, and handles on their jobs."""
