"""What runs launches: the driver, memory, the compiler and replay. It knows no op or kernel."""
