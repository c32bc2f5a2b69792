"""Terminal output, HTML pages and charts."""
