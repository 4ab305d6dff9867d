"""Priority-based exchange of gradients."""
