"""Chat templates, which run in a sandbox and keep callers' text as text."""
