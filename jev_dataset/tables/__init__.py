"""From ordinary tables to records."""
