"""The kinds of structured factor, and the arithmetic that they share."""
