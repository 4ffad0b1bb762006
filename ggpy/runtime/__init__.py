"""The backend interface, and what runs on it: buffers, plans, budgets and discovery."""
