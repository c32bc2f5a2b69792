"""Models of what lies outside a row's numbers and categories: its text, and the other rows of its series."""
