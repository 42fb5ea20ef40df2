"""What an operator declares: its signature, outputs and shapes."""
