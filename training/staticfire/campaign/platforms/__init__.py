"""Where a campaign's jobs run. Each platform keeps a job in a folder of its own, which only the supervisor reads."""
