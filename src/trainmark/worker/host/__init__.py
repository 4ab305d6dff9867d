"""What a host has and what else runs on it, as the stack sees it. Standard library only."""
