"""Speculative decoding: drafters guess a reply's next tokens, and a policy says how many to try."""
