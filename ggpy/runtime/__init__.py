"""The backend interface and what runs on it: plans, budgets, discovery and the cost model.

May import `fusion` and what is below it, but not the scheduler.
"""
