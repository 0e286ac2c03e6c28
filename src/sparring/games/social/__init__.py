"""Games in which each agent has an interest of its own: dilemmas, negotiation and markets."""
