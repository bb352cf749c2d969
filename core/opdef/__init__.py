"""Declaring ops (`op`, `composite`, `collective`), and the registry that plugins fill with them."""
