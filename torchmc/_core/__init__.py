"""What every other room builds on: arguments, seeds, chain states, weights and supports."""
