"""The `stepseal` command: a shell over `Ledger`."""
