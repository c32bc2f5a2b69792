"""The page's state and logic, in plain classes that do not depend on the UI."""
