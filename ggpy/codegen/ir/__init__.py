"""The span program: a span lowered to typed values, loads and stores."""
