"""What every other folder uses: flags, errors, results, the console, storage and the workspace."""
