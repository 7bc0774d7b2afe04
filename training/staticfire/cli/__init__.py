"""The `staticfire` command: stages, and the commands that list, report on, stop and remove runs."""
