"""From a graph to a Plan: simplify, place, order, choose spans, plan memory."""
