"""Suite and plan files, the cases that they ask for, and the order of trials."""
