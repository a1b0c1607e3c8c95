"""Between the store and whoever runs jobs: claiming, completing and maintenance."""
