"""Which adapter a name stands for, and keeping that adapter loaded."""
