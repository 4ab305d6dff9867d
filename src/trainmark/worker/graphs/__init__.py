"""A network apart from any framework: its graph, how to run one, and trials and checks of it."""
