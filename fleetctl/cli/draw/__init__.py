"""Reports as lines for a person. A line is pieces of text with styles, never markup, so no name or log is parsed."""
