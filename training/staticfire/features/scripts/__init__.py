"""run_script: any training script of the user's, under the ledger, the cap and the retries."""
