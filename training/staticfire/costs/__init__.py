"""What a job costs: prices, estimates, the ledger, and the meter and watchdog that keep a cap."""
