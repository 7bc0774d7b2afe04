"""Storage beyond this machine: Modal's volumes and the Hub."""
