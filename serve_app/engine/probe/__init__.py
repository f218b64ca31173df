"""The comparison with PEFT, which decides what the continuous engine serves."""
