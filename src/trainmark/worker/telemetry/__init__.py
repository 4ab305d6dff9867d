"""What the hardware does during a trial, watched from outside it. Standard library only."""
