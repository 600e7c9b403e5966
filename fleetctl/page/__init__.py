"""The report as one HTML page, with plots, that needs neither a network nor scripts."""
