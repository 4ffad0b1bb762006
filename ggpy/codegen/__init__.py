"""A span as a small typed program, and what the backends' renderers share."""
