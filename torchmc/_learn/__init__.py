"""What to train on, when to refit, and coordinates. It knows no kernel."""
