"""Rewrites of the user's cell that keep its comments and layout. Each returns None if it does not apply."""
